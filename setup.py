import site
import sys
import sysconfig
from pathlib import Path

from setuptools import find_packages, setup

OTHER_BUILDS = ("tensorflow_cpu", "tensorflow_aarch64", "tensorflow_cpu_aws", "tensorflow_intel")
OTHER_BUILDS += ("tensorflow_macos", "tensorflow_rocm", "intel_tensorflow", "tf_nightly*")


def tensorflow_requirement():
    """Nothing where another build provides the package: pip would mix the files of the two."""
    # pip hides these folders from imports while it builds, but runs the target's interpreter.
    folders = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    if sys.prefix == sys.base_prefix:
        folders.append(site.getusersitepackages())
    patterns = [f"{name}-*.dist-info" for name in OTHER_BUILDS]
    is_present = any(any(Path(folder).glob(pattern)) for folder in folders for pattern in patterns)
    return [] if is_present else ["tensorflow>=2.15,<2.23"]


setup(
    name="graphrewrite",
    version="0.1.0",
    description="Rewrite TensorFlow GraphDefs and SavedModels without the code that made them",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["graphrewrite", "graphrewrite.*"]),
    package_data={"graphrewrite": ["py.typed", "**/*.pyi", "views/report.css"]},
    install_requires=[
        "absl-py>=1.0",
        "graphviz>=0.20",
        "lazy_loader>=0.4",
        "numpy>=1.23",
        "platformdirs>=3",
        "protobuf>=4.22",
        "rich>=13",
        *tensorflow_requirement(),
    ],
    extras_require={
        "test": ["hypothesis", "pytest", "pytest-xdist"],
        "converters": ["onnx", "onnxruntime", "tf2onnx>=1.16"],
        "dev": ["grpcio-tools", "import-linter", "mypy", "ruff", "types-protobuf"],
    },
    entry_points={"console_scripts": ["graphrewrite = graphrewrite.cli.main:main"]},
)
