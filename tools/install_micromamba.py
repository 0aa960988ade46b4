"""Installs micromamba from conda-forge into the given folder, for machines with no conda tool."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str) -> None:
    packages = await solve(
        ["conda-forge"], ["micromamba"], virtual_packages=VirtualPackage.detect()
    )
    await install(packages, prefix, show_progress=False)


asyncio.run(main(sys.argv[1]))
