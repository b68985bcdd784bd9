from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
TENSORFLOW = "tensorflow>=2.15,<2.23"

setup(
    name="graphrewrite",
    version="0.2.0",
    description="Rewrite TensorFlow GraphDefs and SavedModels without the code that made them",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["graphrewrite", "graphrewrite.*"]),
    package_data={"graphrewrite": ["py.typed", "**/*.pyi", "views/report.css"]},
    install_requires=[
        "absl-py>=1.0",
        "google-crc32c>=1.5",
        "graphviz>=0.20",
        "lazy_loader>=0.4",
        "ml_dtypes>=0.2",
        "numpy>=1.23",
        "platformdirs>=3",
        "protobuf>=4.22",
        "rich>=13",
        TENSORFLOW,
    ],
    extras_require={
        "tensorflow": [TENSORFLOW],  # Adds nothing; the first release documented it.
        "test": [
            "flask",
            "flask-cors",
            "hypothesis",
            "moto[s3]>=5",
            "s3fs>=2023.12",
            "pytest",
            "pytest-xdist",
            "tf-keras>=2.15,<2.23",
        ],
        "converters": ["onnx", "onnxruntime", "tf2onnx>=1.16"],
        "litert": ["ai-edge-litert"],
        "opencv": ["opencv-python-headless>=4.8,<5"],
        "remote": ["fsspec>=2023.12"],
        "dev": [
            "grpcio-tools",
            "import-linter",
            "mypy",
            "ruff",
            "tensorflow-serving-api",
            "types-protobuf",
        ],
    },
    entry_points={"console_scripts": ["graphrewrite = graphrewrite.cli.main:main"]},
)
