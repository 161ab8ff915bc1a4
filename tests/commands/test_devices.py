import json

import pytest

from optap.hardware.identity import resolve
from support import cli


@pytest.mark.parametrize(
    ("soc", "family"),
    [
        *((name, "910") for name in ("910A", "910ProA", "910PremiumA", "910B", "910ProB")),
        *((name, "910B") for name in ("910B1", "910B2C", "910B3", "910B4-1", "910B9")),
        *((name, "910_93") for name in ("910_9391", "910_9362", "910_93zz")),
        *((name, "950") for name in ("950DT_9571", "950PR_957b", "950DT_95A1", "950DT_9581x", "910_9599")),
        ("310P3", "310P"),
        ("310B4", "310B"),
        ("42", "Ascend42"),
    ],
)
def test_ascend_families(soc, family):
    identity = resolve(f"Ascend{soc}")
    assert (identity.vendor, identity.family, identity.arch) == ("huawei", family, f"Ascend{soc}")


@pytest.mark.parametrize(
    ("target", "arch", "family"),
    [("7.0", "sm_70", "Volta"), ("sm_75", "sm_75", "Turing"), ("8.6", "sm_86", "Ampere"), ("8.9", "sm_89", "Ada"),
     ("sm_90a", "sm_90", "Hopper"), ("10.0", "sm_100", "Blackwell"), ("sm_120", "sm_120", "Blackwell")],
)  # fmt: skip
def test_nvidia_compute_capabilities(target, arch, family):
    identity = resolve(target)
    assert (identity.vendor, identity.arch, identity.family, identity.db_id) == ("nvidia", arch, family, arch)


@pytest.mark.parametrize(
    ("target", "arch", "sramecc", "reported", "xnack", "db_id"),
    [
        ("gfx90a:sramecc+:xnack+", "gfx90a", None, True, True, "gfx90a_xnack"),
        ("gfx90a:sramecc+:xnack-", "gfx90a", None, True, False, "gfx90a"),
        ("gfx906", "gfx906", True, True, None, "gfx906"),
        ("gfx908:sramecc-:xnack+", "gfx908", True, False, True, "gfx908_xnack"),
        ("gfx900:sramecc-", "gfx900", None, None, None, "gfx900"),
        ("Vega10:sramecc+", "gfx900", None, None, None, "gfx900"),
        ("Fiji", "gfx803", None, None, None, "gfx803"),
        ("gfx804", "gfx803", None, None, None, "gfx803"),
        ("10.3.0 Sienna_Cichlid 18", "gfx1030", None, None, None, "gfx1030"),
        ("gfx9999:xnack+", "gfx9999", None, None, True, "gfx9999_xnack"),
    ],
)
def test_amd_targets(target, arch, sramecc, reported, xnack, db_id):
    found = resolve(target)
    assert (found.vendor, found.name, found.arch, found.db_id) == ("amd", arch, arch, db_id)
    assert (found.sramecc, found.sramecc_reported, found.xnack) == (sramecc, reported, xnack)


def test_an_unknown_name_passes_through():
    assert set(vars(resolve("Abacus 9")).values()) == {"Abacus 9", "unknown", None}


@pytest.mark.parametrize(
    ("arch", "enforced", "db_id", "sramecc"),
    [("", "", "gfx90a_xnack", None), ("gfx908:xnack-", "", "gfx908", True), ("", "gfx906", "gfx906_xnack", True),
     ("", "Fiji", "Fiji_xnack", None)],
)  # fmt: skip
def test_the_command_honours_miopen_overrides(arch, enforced, db_id, sramecc):
    overrides = {"MIOPEN_DEVICE_ARCH": arch, "MIOPEN_DEBUG_ENFORCE_DEVICE": enforced}
    [row] = json.loads(cli("devices", "gfx90a:sramecc+:xnack+", "--format", "json", env=overrides).stdout)
    assert (row["db_id"], row["sramecc"]) == (db_id, sramecc)


def test_the_command_lists_the_catalog():
    rows = {row["name"]: row for row in json.loads(cli("devices", "--format", "json").stdout)}
    assert (rows["H100"]["arch"], rows["MI300X"]["family"], rows["Ascend910B3"]["family"]) == ("sm_90", "CDNA3", "910B")
