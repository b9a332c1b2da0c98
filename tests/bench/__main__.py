"""Runs the areas and prints their tables."""

import argparse
import importlib
import os
import pkgutil
import platform
import re
import sys
import traceback
from pathlib import Path
from typing import Callable

from bench import page
from bench.runner import Bench


def find_areas() -> dict[str, Callable[[Bench], None]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {name: importlib.import_module(f"bench.{name}") for name in names if not name.startswith("_")}
    return {name: module.run for name, module in modules.items() if hasattr(module, "run")}


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cpu = model[1] if model else platform.machine()
    return f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GiB, Linux {platform.release()}"


def main() -> int:
    areas = find_areas()
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Times agentbox and its peers in one run. A missed target is shown, and is no failure.",
    )
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"{', '.join(areas)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="fewer runs, and smaller inputs")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    options = parser.parse_args()
    for name in options.areas:
        if name not in areas:
            parser.error(f"there is no area {name!r}; there are {', '.join(areas)}")
    if options.quick and options.write:
        parser.error("the manual holds full runs only")

    failed = []
    for name in options.areas or areas:
        print(f"Measuring {name}", file=sys.stderr)
        bench, load = Bench(quick=options.quick), os.getloadavg()[0]
        try:
            with bench.area():
                areas[name](bench)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        text = f"{bench.markdown()}\n\n`scripts/bench {name}` on {hardware()}, {bench.accelerator}."
        print(f"{text} Load {load:.1f} at the start.\n", flush=True)
        if options.write and name not in failed:
            page.write_table(name, text)
    if options.write:
        page.write_chart()
    if failed:
        print(f"Did not finish: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
