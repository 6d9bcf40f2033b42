"""The built-in target files, and users' files that extend them."""

import subprocess
from dataclasses import replace

import pytest
from deploy import bundles
from nbuild import NbuildError
from nbuild.target import list_target_names, load_target

# From the vendors' specifications: the CPU, the core count, and the data caches in KiB, L1 first.
BOARDS = {
    "rpi-zero2": ("cortex-a53", 4, [32, 512]),
    "rpi3": ("cortex-a53", 4, [32, 512]),
    "rpi4": ("cortex-a72", 4, [32, 1024]),
    "rpi5": ("cortex-a76", 4, [64, 512, 2048]),
    "rk3566": ("cortex-a55", 4, [32, 512]),
    "rk3588": ("cortex-a76", 4, [64, 512, 3072]),
    "imx8mp": ("cortex-a53", 4, [32, 512]),
    "jetson-orin": ("cortex-a78", 6, [64, 256, 2048]),
}
MACROS = {"dotprod": "__ARM_FEATURE_DOTPROD", "fp16": "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC"}


def list_feature_macros(cpu):
    """Return the feature macros that GCC defines for `cpu`."""
    command = ["aarch64-linux-gnu-gcc", f"-mcpu={cpu}", "-dM", "-E", "-xc", "/dev/null"]
    arguments = subprocess.check_output(command, text=True).split()
    return {argument for argument in arguments if argument.startswith("__ARM_FEATURE_")}


@pytest.mark.parametrize("name", BOARDS)
def test_parameters_match_vendor_specifications(name):
    target = load_target(name)
    assert (target.cpu, target.cores, [cache.kib for cache in target.core.caches]) == BOARDS[name]


@pytest.mark.parametrize("name", sorted(set(list_target_names()) - {"host"}))
def test_features_and_qemu_cpu_match_cpu(name):
    target = load_target(name)
    macros = list_feature_macros(target.cpu)
    assert target.features == {feature for feature, macro in MACROS.items() if macro in macros}
    assert macros - {"__ARM_FEATURE_CRC32"} == list_feature_macros(target.qemu_cpu) - {
        "__ARM_FEATURE_CRC32"
    }


@pytest.mark.parametrize("name", ["rk3566", "jetson-orin"])
def test_program_runs_on_its_cpu_and_reports_an_older_one(name, tmp_path):
    bundle = bundles.build_offset_bundle(tmp_path, name)

    def run_selftest(cpu):
        command = ["qemu-aarch64", "-cpu", cpu, bundle.program, "--selftest"]
        return subprocess.run(command, capture_output=True, text=True)

    assert run_selftest(bundle.target.qemu_cpu).stdout.startswith("PASS")
    older = run_selftest("cortex-a53")
    assert older.returncode == 1
    assert "--target aarch64" in older.stderr


def test_derived_file_overrides_only_its_keys(tmp_path):
    (tmp_path / "family.toml").write_text('extends = "rk3588"\ncores = 2\n')
    (tmp_path / "custom.toml").write_text('extends = "family.toml"\n[core]\nghz = 2\n')
    base = load_target("rk3588")
    expected = replace(base, name="custom", cores=2, core=replace(base.core, ghz=2.0))
    assert load_target(tmp_path / "custom.toml") == expected


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    (tmp_path / "custom.toml").write_bytes(b'\xef\xbb\xbfextends = "rpi5"\r\ncores = 2\r\n')
    assert load_target(tmp_path / "custom.toml") == replace(
        load_target("rpi5"), name="custom", cores=2
    )


@pytest.mark.parametrize(
    ("text", "mistyped", "suggestion"),
    [
        ("coress = 2", "coress", "cores"),
        ("CPU = 'cortex-a76'", "CPU", "cpu"),
        ("qemu-cpu = 'max'", "qemu-cpu", "qemu_cpu"),
        ("extend = 'rpi5'", "extend", "extends"),
        ("extends = 'rk3858'", "rk3858", "rk3588"),
        ("features = ['dotprd']", "dotprd", "dotprod"),
        ("[core]\nvector_pipe = 2", "core.vector_pipe", "vector_pipes"),
        ("[core]\ncaches = [{kb = 32, miss_cycles = 1}]", "core.caches.kb", "kib"),
    ],
)
def test_mistyped_key_or_value_gets_suggestion(tmp_path, text, mistyped, suggestion):
    (tmp_path / "custom.toml").write_text(text)
    message = bundles.run_command("targets", tmp_path / "custom.toml", status=1).stderr
    assert repr(mistyped) in message
    assert f"Did you mean {suggestion!r}?" in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends = 'custom.toml'", "extends itself"),
        ("extends = 'gone.toml'", "cannot read"),
        ("core.caches = [{kib = 1, ways = 32, miss_cycles = 1}]", "cannot have 32 ways"),
        (f"core.caches = [{'{kib = 1, miss_cycles = 1},' * 5}]", "from 1 to 4"),
        ("cores = 0", "cores must be"),
        ("cores = '4'", "an integer"),
        ("core = 3", "core must be a table, not 3"),
        ("core.caches = [{kib = 1}]", "the key 'core.caches.miss_cycles' is missing"),
        ("core.caches = [{kib = 1, miss_cycles = 'x'}]", "caches.miss_cycles must be a number"),
        ("cpu = '-O0'", "the name of a core"),
        ("format = 2", "Upgrade nbuild"),
    ],
)
def test_invalid_value_is_rejected(tmp_path, text, message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(NbuildError, match=message):
        load_target(tmp_path / "custom.toml")
