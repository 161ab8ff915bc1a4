"""Device identity: what a runtime reports, resolved into vendor, architecture, family and tuning key."""

from __future__ import annotations

import re
from dataclasses import dataclass

_ASCEND_FAMILIES = {
    r"Ascend910(A|ProA|PremiumA|B|ProB)?": "910",  # a bare 910B is a first-generation chip
    r"Ascend910B\d.*": "910B",
    r"Ascend910_93\w\w.*": "910_93",
    r"Ascend(950(DT|PR)?(_95\w\w.*)?|910_95.*)": "950",
    r"Ascend310P\d?": "310P",
    r"Ascend310B\d?": "310B",
}

_NVIDIA_TARGET = re.compile(r"(?:sm_|compute_)(\d{1,2})(\d)[af]?|(\d{1,2})\.(\d)")
_NVIDIA_FAMILIES = {
    r"sm_3\d": "Kepler",
    r"sm_5\d": "Maxwell",
    r"sm_6\d": "Pascal",
    r"sm_7[02]": "Volta",
    r"sm_75": "Turing",
    r"sm_8[0-8]": "Ampere",
    r"sm_89": "Ada",
    r"sm_90": "Hopper",
    r"sm_1[0-2]\d": "Blackwell",
}

_AMD_ALIASES = {
    **dict.fromkeys(("Ellesmere", "Baffin", "RacerX", "Polaris10", "Polaris11", "Tonga", "Fiji"), "gfx803"),
    **dict.fromkeys(("gfx800", "gfx802", "gfx804"), "gfx803"),
    **dict.fromkeys(("Vega10", "gfx901"), "gfx900"),
    "10.3.0 Sienna_Cichlid 18": "gfx1030",
}
_AMD_FAMILIES = {
    r"gfx8\w\w": "GCN3",
    r"gfx908": "CDNA1",
    r"gfx90a": "CDNA2",
    r"gfx90\w": "GCN5",
    r"gfx94\w": "CDNA3",
    r"gfx950": "CDNA4",
    r"gfx101\w": "RDNA1",
    r"gfx103\w": "RDNA2",
    r"gfx11\w\w": "RDNA3",
    r"gfx120\w": "RDNA4",
}


@dataclass(frozen=True)
class Identity:
    name: str
    vendor: str
    arch: str
    family: str
    db_id: str  # the key of per-architecture tuning data
    sramecc: bool | None = None  # AMD's target features; None is unknown
    sramecc_reported: bool | None = None
    xnack: bool | None = None

    @property
    def columns(self) -> dict[str, str]:
        """Its part of a row of the devices frame."""
        return {"vendor": self.vendor, "name": self.name, "arch": self.arch, "family": self.family, "db_id": self.db_id}


def resolve(
    name: str, *, vendor: str | None = None, target: str | None = None, enforced: str | None = None
) -> Identity:
    """An unknown name passes through.

    `target` is the compute capability, AMD target id or SoC name, where `name` is only a product's.
    `enforced` replaces an AMD target's name and keeps its features.
    """
    target = target or name
    vendor = vendor or _vendor_of(target)
    if vendor == "amd":
        return _amd(name, target, enforced)
    arch, families = target, _ASCEND_FAMILIES if vendor == "huawei" else {}
    if vendor == "nvidia" and (capability := _NVIDIA_TARGET.fullmatch(target)):
        arch, families = "sm_" + "".join(filter(None, capability.groups())), _NVIDIA_FAMILIES
    return Identity(name or arch, vendor, arch, _family(arch, families), arch)


def _vendor_of(target: str) -> str:
    if target.startswith("Ascend"):
        return "huawei"
    if _NVIDIA_TARGET.fullmatch(target):
        return "nvidia"
    is_amd = target.partition(":")[0] in _AMD_ALIASES or re.search(r"\Agfx|:(sramecc|xnack)[+-]", target)
    return "amd" if is_amd else "unknown"


def _family(arch: str, families: dict[str, str]) -> str:
    return next((family for pattern, family in families.items() if re.fullmatch(pattern, arch)), arch)


def _amd(name: str, target: str, enforced: str | None) -> Identity:
    """Follows MIOpen, so that db_id names its tuning databases."""
    bare = target.partition(":")[0]
    arch = enforced or _AMD_ALIASES.get(bare, bare)

    def feature(flag: str) -> bool | None:
        return True if f":{flag}+" in target else False if f":{flag}-" in target else None

    # Old drivers misreport SRAM ECC, so it follows from the chip. Being the default there, it adds no suffix.
    sramecc = True if arch in ("gfx906", "gfx908") else None
    reported = None if arch == "gfx900" else sramecc if feature("sramecc") is None else feature("sramecc")
    xnack = feature("xnack")
    product = arch if name in ("", target) else name
    return Identity(
        product, "amd", arch, _family(arch, _AMD_FAMILIES), arch + "_xnack" * bool(xnack), sramecc, reported, xnack
    )
