"""Installs the tested PyTorch, built for a device, into the Python that runs this."""

import argparse
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parent.parent / "constraints.txt"
PIP = [sys.executable, "-m", "pip"]
INTEL_VENDOR_ID = "0x8086"
INTEGRATED_GPU_ADDRESS = "0000:00:02.0"


def detect_device() -> str:
    if Path("/dev/nvidiactl").exists():
        return "cuda"
    for vendor in Path("/sys/class/drm").glob("renderD*/device/vendor"):
        integrated = vendor.parent.resolve().name == INTEGRATED_GPU_ADDRESS
        if vendor.read_text().strip() == INTEL_VENDOR_ID and not integrated:
            return "xpu"
    return "cpu"


def installed_version() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""


def versions_in_pips_sources() -> list[str]:
    listing = subprocess.run([*PIP, "index", "versions", "torch"], capture_output=True, text=True)
    return re.findall(r"\d[\w.+]*", listing.stdout)


def install(device: str) -> None:
    [release] = re.findall(r"^torch==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE)
    if device == "auto":
        if installed_version().partition("+")[0] == release:
            return  # keeps the build that an earlier DEVICE= chose
        device = detect_device()
    # PyPI has the CUDA build. The others carry a suffix, and are on PyTorch's own index.
    version = release if device == "cuda" else f"{release}+{device}"
    if installed_version() == version:
        return

    print(f"Installing PyTorch {release} for {device}.", flush=True)
    command = [*PIP, "install", "--constraint", str(CONSTRAINTS), f"torch==={version}"]
    if device != "cuda" and version not in versions_in_pips_sources():
        command += ["--extra-index-url", f"https://download.pytorch.org/whl/{device}"]
    if installed_version():
        # NVIDIA's and Intel's Triton install into the same folder, and break each other.
        subprocess.run([*PIP, "uninstall", "-qq", "--yes", "triton", "triton-xpu"], check=True)
    sys.exit(subprocess.run(command).returncode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DEVICE", choices=["auto", "cpu", "xpu", "cuda"])
    install(parser.parse_args().DEVICE)
