from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="graphrewrite",
    version="0.1.0",
    description="Rewrite TensorFlow GraphDefs and SavedModels without the code that made them",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["graphrewrite", "graphrewrite.*"]),
    package_data={"graphrewrite": ["py.typed"]},
    install_requires=[
        "absl-py>=1.0",
        "graphviz>=0.20",
        "numpy>=1.23",
        "platformdirs>=3",
        "protobuf>=4.22",
        "rich>=13",
        "tensorflow>=2.15,<2.23",
    ],
    extras_require={
        "test": ["hypothesis", "pytest", "pytest-xdist"],
        "dev": ["grpcio-tools", "import-linter", "mypy", "ruff", "types-protobuf"],
    },
    entry_points={"console_scripts": ["graphrewrite = graphrewrite.cli.main:main"]},
)
