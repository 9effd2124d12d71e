"""The one C extension. All other settings are in pyproject.toml."""

import sysconfig

from setuptools import Extension, setup

# Without a compiler the install goes on, and calls are checked in Python. A Python without the GIL
# has no limited API, so it does the same.
machine = Extension(
    "exportkit._contract.check.compiled.machine",
    ["exportkit/_contract/check/compiled/machine.c"],
    py_limited_api=True,
    optional=True,
)
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()
else:
    setup(ext_modules=[machine], options={"bdist_wheel": {"py_limited_api": "cp310"}})
