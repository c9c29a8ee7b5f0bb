"""Maps the three top folders into the package, without the links that Windows' git cannot make."""

from setuptools import find_packages, setup

FOLDERS = ["converter", "format_spec", "loaders"]

own = find_packages("qpack", exclude=[f"{folder}*" for folder in FOLDERS])
mapped = find_packages(include=[f"{folder}*" for folder in FOLDERS])
setup(
    packages=["qpack", *(f"qpack.{name}" for name in own + mapped)],
    package_dir={"qpack": "qpack"} | {f"qpack.{folder}": folder for folder in FOLDERS},
)
