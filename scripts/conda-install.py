"""Usage: conda-install.py DOWNLOADS PREFIX PACKAGE...

Installs packages from conda-forge, and runs none of their scripts. conda.sh calls this.
"""

import asyncio
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve  # type: ignore


async def main(downloads: str, prefix: str, *packages: str) -> None:
    gateway = Gateway(cache_dir=Path(downloads, "index"))
    machine = VirtualPackage.detect()
    records = await solve(["conda-forge"], packages, gateway, virtual_packages=machine)
    print(*(record.file_name for record in records), sep="\n")
    cache = Path(downloads, "packages")
    await install(records, prefix, cache, execute_link_scripts=False, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
