from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

setup(
    name="graphrewrite",
    version="0.3.0",
    description="Rewrite TensorFlow GraphDefs and SavedModels without the code that made them",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["graphrewrite", "graphrewrite.*"]),
    package_data={"graphrewrite": ["py.typed", "**/*.pyi", "views/report.css"]},
    install_requires=[
        "absl-py>=1.0",
        "google-crc32c>=1.6",  # Without pkg_resources, 1.5 falls back on slow Python code.
        "graphviz>=0.20",
        "lazy_loader>=0.4",
        "ml_dtypes>=0.2",
        "numpy>=1.23.5",
        "platformdirs>=3",
        "protobuf>=4.25",  # Earlier ones crash when TensorFlow adds descriptors that are cached.
        "rich>=13",
        "tensorflow>=2.15,<2.23",
    ],
    extras_require={
        "test": [
            "flask>=3",
            "flask-cors>=4",
            "hypothesis>=6.100",
            "moto[s3]>=5",
            "s3fs>=2023.12",
            "pytest>=8.2",
            "pytest-xdist>=3.5",
            "tf-keras>=2.15,<2.23",
        ],
        # onnx 1.19.0 needs ml_dtypes 0.5 without saying so, and TensorFlow 2.15 pins an older one.
        "converters": ["onnx>=1.14,!=1.19.0", "onnxruntime>=1.18", "tf2onnx>=1.17"],
        "jax": ["jaxlib>=0.6.2"],
        "litert": ["ai-edge-litert>=1.0.1"],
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
