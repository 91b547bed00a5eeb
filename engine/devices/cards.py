"""The GPUs that the kernel shows, whatever torch makes of them. It imports no torch."""

from pathlib import Path
from typing import Literal, NamedTuple

from kvrelay.internal.paths import read_or_empty

GpuKind = Literal["cuda", "xpu"]

_KINDS: dict[str, GpuKind] = {"0x10de": "cuda", "0x8086": "xpu"}  # by PCI vendor
_DISPLAY_CLASS = "0x03"
_INTEGRATED_ADDRESS = "0000:00:02.0"


class Card(NamedTuple):
    kind: GpuKind
    pci_id: str  # vendor:device, or empty where the bus is hidden
    driver: str  # the kernel's, or empty
    integrated: bool = False

    def __str__(self) -> str:
        maker = "NVIDIA" if self.kind == "cuda" else "Intel"
        words = [maker, "integrated GPU" if self.integrated else "card", self.pci_id]
        return " ".join(filter(None, words))


def find_cards(root: Path = Path("/")) -> list[Card]:
    cards = []
    for folder in sorted(root.glob("sys/bus/pci/devices/*")):
        category, vendor, model = (
            read_or_empty(folder / name) for name in ("class", "vendor", "device")
        )
        if category.startswith(_DISPLAY_CLASS) and (kind := _KINDS.get(vendor)):
            link = folder / "driver"
            driver = link.readlink().name if link.is_symlink() else ""
            integrated = kind == "xpu" and folder.name == _INTEGRATED_ADDRESS
            cards.append(Card(kind, f"{vendor[2:]}:{model[2:]}", driver, integrated))
    # Sandboxes and WSL pass a card through without its bus.
    signs = (root / "dev/nvidiactl", root / "usr/lib/wsl/lib/libcuda.so.1")
    if any(map(Path.exists, signs)) and not any(card.kind == "cuda" for card in cards):
        cards.append(Card("cuda", "", "nvidia"))
    return cards
