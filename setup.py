"""Select one of OpenCV's four builds, which overwrite each other's files. All other metadata is in setup.cfg.

If the target environment already has a build, that one is required, so a user's `cv2.imshow` keeps working.
"""

import configparser
import sysconfig
from importlib import metadata

from setuptools import setup

DEFAULT_BUILD = "opencv-python-headless"  # it needs no desktop libraries
BUILDS = ("opencv-contrib-python", "opencv-python", "opencv-contrib-python-headless")


def find_opencv_build() -> str:
    """Return the name of the installed build, or else `DEFAULT_BUILD`."""
    # pip hides these directories from `sys.path` while it builds.
    paths = [sysconfig.get_path("platlib"), sysconfig.get_path("platlib", sysconfig.get_preferred_scheme("user"))]
    return next((name for name in BUILDS if any(metadata.distributions(name=name, path=paths))), DEFAULT_BUILD)


config, build = configparser.ConfigParser(), find_opencv_build()
config.read("setup.cfg")
requirements = config["options"]["install_requires"].replace(DEFAULT_BUILD, build).split()
extras = {name: text.split() for name, text in config["options.extras_require"].items()}
if not build.endswith("headless"):  # Ultralytics is published once for each kind of build
    extras["bench"] = [line.replace("-opencv-headless", "") for line in extras["bench"]]
setup(install_requires=requirements, extras_require=extras)
