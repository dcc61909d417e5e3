"""Exported C against the JAX model: for each kind of layer, on each compiler and processor, and as users call it."""

import concurrent.futures
import ctypes
import functools
import json
import platform
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from bamsprod_optax._deploy.c import source
from benchmarks import _toolchains, shipping
from benchmarks._toolchains import AARCH64, CORTEX_M, Target
from tests.deploy import exported
from tests.deploy.exported import Dense, Wiring, example, expected, flatten, predict
from tests.helpers import FIXTURES, assert_close, assert_equal, normal, run, run_tiny
from tests.models import IMAGES, call, linen_net, net

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

CPU = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
# Each path's compiler flag, the processor's feature, and an instruction that only it uses.
PATHS = {
    "portable": ("", "", ""),
    "avx2": ("-march=haswell", "avx2", "vpmaddubsw"),
    "skylake": ("-march=skylake-avx512", "avx512bw", "vpternlogd\t$116"),
    "avx512": ("-march=icelake-server", "avx512_vpopcntdq", "vpopcntd"),
}
SANITIZED = "-O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
TARGETS = {
    **{f"{cc}-{path}": Target(f"{cc} {SANITIZED} {PATHS[path][0]}") for cc in ("gcc", "clang") for path in PATHS},
    "gcc-fast": Target("gcc -O3 -march=native -ffp-contract=fast"),
    "gcc-aarch64": AARCH64,
    "clang-aarch64": AARCH64._replace(compiler="clang -O2 --target=aarch64-linux-gnu"),
    "cortex-m4": CORTEX_M,
}
EMULATED = f"gcc -Os -Wno-psabi -isystem {Path(__file__).parent / 'emulated'} -D__AVX512BW__"


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {missing[0]}")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A model's folder, inputs and outputs. The export saw only four of the inputs."""

    @functools.cache
    def write(name):
        (model, x), folder = example(name), tmp_path_factory.mktemp(name)
        bnn.export(model, folder / "net.c", x[:4])
        return folder, x, flatten(expected(model, x))

    return write


def calls(folder):
    """The steps of `run`, less its loops."""
    body = (folder / "net.c").read_text().split("static void run(")[1].split("\n}")[0]
    return re.findall(r"^    (?!loop|poison)(\w+)\(", body, re.MULTILINE)


def macro(folder, name):
    (folder / "macro.c").write_text(f'#include "net.h"\nconst size_t value = {name};\n')
    return ctypes.c_size_t.in_dll(_toolchains.library(folder / "macro.c", "gcc"), "value").value


@pytest.mark.parametrize("name", exported.MODELS)
@pytest.mark.slow
def test_each_kind_of_model(written, name):
    folder, x, y = written(name)
    assert_close(_toolchains.run(folder, TARGETS["gcc-portable"], x)[0], y, 1e-4)


@pytest.mark.parametrize("target", list(TARGETS)[1:])
@pytest.mark.slow
def test_each_compiler_and_processor(written, target):
    compiler, emulator, _ = TARGETS[target]
    needs(compiler.split()[0], *emulator.split()[:1], *["aarch64-linux-gnu-gcc"] * ("aarch64" in target))
    if (feature := PATHS.get(target.split("-")[1], ("", ""))[1]) not in CPU:
        pytest.skip(f"needs a processor with {feature}")
    for name in ("dense", "convolutions", "shortcuts"):
        folder, x, y = written(name)
        assert_close(_toolchains.run(folder, TARGETS[target], x)[0], y, 1e-4)


@pytest.mark.parametrize(
    ("compiler", "instruction"),
    [(f"gcc {flag}", instruction) for flag, _, instruction in list(PATHS.values())[1:]]
    + [("aarch64-linux-gnu-gcc", "uadalp")],
)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs compilers for x86-64 and for Arm")
def test_the_compilers_flags_choose_the_tuned_path(written, compiler, instruction):
    needs(compiler.split()[0])
    folder = written("scanned")[0]
    assert instruction in _toolchains.call(folder, *compiler.split(), "-O1", "-S", "net.c", "-o", "-")


@pytest.mark.parametrize("flags", ["-fsanitize=address,undefined -fno-sanitize-recover=all", "-D__AVX512VPOPCNTDQ__"])
@pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs libsimde-dev")
@pytest.mark.slow
def test_avx512_on_any_processor(written, flags):
    for name in ("dense", "convolutions", "windows"):
        folder, x, y = written(name)
        assert_close(_toolchains.run(folder, Target(f"{EMULATED} {flags}"), x[:3])[0], y[:3], 1e-4)


@pytest.mark.parametrize(
    ("macros", "chosen"),
    [
        ("_M_X64", "This model is built as portable C"),
        ("_M_X64 __AVX2__", "_mm256_shuffle_epi8"),
        ("_M_X64 __AVX2__ __AVX512BW__", "_mm512_ternarylogic_epi32"),
        ("_M_ARM64", "vcntq_u8"),
    ],
)
def test_msvcs_macros_choose_the_tuned_path_or_a_message(macros, chosen, tmp_path):
    """Only the preprocessor runs, with the macros that Microsoft documents."""
    (tmp_path / "net.c").write_text(re.sub("#include <.*>", "", source._kernels()))
    defined = (f"-D{name}" for name in ("_MSC_VER", *macros.split()))
    text = _toolchains.call(tmp_path, "gcc", "-E", "-undef", *defined, "net.c")
    assert chosen in text and ("portable C" in text) == (macros == "_M_X64") and "__attribute__" not in text


@pytest.mark.slow
def test_signs_stay_packed_between_layers(written):
    folder = written("convolutions")[0]
    assert calls(folder) == [
        "real_product",
        "sign_product",
        "pool_signs",
        *["sign_product"] * 3,
        "regroup",
        "sign_product",
    ]
    assert calls(written("dense")[0]) == [
        "mixed_product",
        "sign_product",
        "sign_product",
        "mixed_product",
        "real_product",
    ]
    assert calls(written("standard_parts")[0]).count("sign_product") == 6  # All but DoReFa's two.
    assert calls(written("remat")[0]) == ["pack", "sign_product", "sign_product"]
    assert calls(written("sequences")[0])[-1] == "sign_product"  # Its input quantizer is a user's.


@pytest.mark.slow
def test_memory_by_hand(written):
    folder = written("scanned")[0]
    # Three layers of 40 x 40: the shortcut and one layer's sums are alive at once, and the last lies in the output.
    # Each starts on a cache line, and so does the test for NaN.
    assert "float reals[97 * NET_BLOCK + 16]" in (folder / "net.h").read_text()
    assert macro(folder, "NET_WORKSPACE_BYTES") == macro(folder, "sizeof(net_workspace)")
    bits = 3 * 4 * (2 * 40 + 24)  # two words for each output, and zeros to fill a tile
    assert macro(folder, "NET_CONSTANT_BYTES") == bits + 3 * 4 * 40 + 4 * (64 + 2)  # the biases, and one threshold
    assert macro(written("twice")[0], "NET_CONSTANT_BYTES") == macro(written("remat")[0], "NET_CONSTANT_BYTES")
    assert [macro(written(name)[0], "NET_BLOCK") > 1 for name in ("dense", "shortcuts")] == [True, False]


@pytest.mark.slow
def test_a_cortex_m_needs_what_the_header_says(written):
    needs("arm-none-eabi-gcc", "qemu-system-arm")
    folder, x, _ = written("dense")
    sizes = shipping.on_cortex_m(folder, x[:1])[1]
    assert 0 < sizes["flash"] - macro(folder, "NET_CONSTANT_BYTES") < 6000 and 2048 < sizes["stack"] < 4096
    assert sizes["static"] - macro(folder, "(NET_WORKSPACE_BYTES - 68) / NET_BLOCK + 68") in range(1200)  # `errno`
    assert "malloc" not in _toolchains.call(folder, "arm-none-eabi-nm", "alone")


def test_threads_each_bring_a_workspace(written):
    folder, x, y = written("convolutions")
    function = _toolchains.library(folder / "net.c", "gcc -O1").net_predict_with
    size = macro(folder, "NET_WORKSPACE_BYTES")

    def work(index):
        dirty = ctypes.create_string_buffer(b"\xff" * (size + 4 * index))
        return _toolchains.bound(
            function, np.roll(x, index, 0).repeat(9, 0), y.shape[1], ctypes.byref(dirty, 4 * index)
        )()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, range(4))), [np.roll(y, index, 0).repeat(9, 0) for index in range(4)], 1e-4)


@pytest.mark.slow
def test_a_bad_input_spoils_only_its_own_output(written):
    folder, x, y = written("convolutions")
    x = x[:4].copy()
    x[1, -1, -1, -1], x[3, 0, 0, 0] = np.nan, -np.inf
    found = predict(folder / "net.c", x, y.shape[1])
    assert np.isnan(found[1::2]).all() and predict(folder / "net.c", x[:0], y.shape[1]).size == 0
    assert_close(found[::2], y[:4:2], 1e-4)


def test_linen_and_bytes(tmp_path):
    bln.export(*linen_net(), tmp_path / "linen.c", IMAGES[:2], train=False)
    assert_close(predict(tmp_path / "linen.c", IMAGES, 4), call(net(), IMAGES), 1e-4)
    model, x = nnx.Sequential(lambda x: x / 4 - 30, Dense(9, 3)), np.arange(0, 252, 7, np.uint8).reshape(4, 9)
    bnn.export(model, tmp_path / "bytes.c", x)
    assert_equal(predict(tmp_path / "bytes.c", x, 3), model(x))


class Cell(nnx.Module):
    def __init__(self):
        self.cell, self.head = bnn.binarize(nnx.GRUCell(5, 12, rngs=nnx.Rngs(0)), input_quantizer=None), Dense(12, 2)

    def __call__(self, state, x, unused):
        state, y = self.cell(state, x)
        return state, nnx.softplus(self.head(y)), state, x


def test_a_recurrent_cell_streams(tmp_path):
    model, steps, state = Cell(), normal(0, 6, 20, 5), normal(1, 20, 12)
    bnn.export(model, tmp_path / "net.c", state, steps[0], steps[0])
    function = _toolchains.library(tmp_path / "net.c", f"gcc {_toolchains.STRICT}").net_predict
    assert [macro(tmp_path, f"NET_{name}_SIZE") for name in ("INPUT_0", "INPUT_2", "OUTPUT_1")] == [12, 5, 2]
    ours = theirs = (state,)
    for x in steps:
        inputs, ours = (ours[0], x, x), [np.empty((20, size), np.float32) for size in (12, 2, 12, 5)]
        function(*(array.ctypes.data_as(ctypes.c_void_p) for array in (*inputs, *ours)), ctypes.c_size_t(20))
        assert_close(ours, theirs := call(model, theirs[0], x, x), 1e-4)


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    names = ['"}; int x; //', "a\\", "*/ ??/\n#error", "café 猫1", "", "%s\t", 7]
    bnn.export(Dense(4, 7), tmp_path / "my net-2.c", normal(0, 2, 4), class_names=names)
    library = _toolchains.library(tmp_path / "my net-2.c", f"gcc {_toolchains.STRICT}")
    assert [name.decode() for name in (ctypes.c_char_p * 7).in_dll(library, "my_net_2_class_names")] == [
        *map(str, names)
    ]


@pytest.mark.slow
def test_two_models_link_into_one_cpp_program(tmp_path):
    needs("g++")
    layers, x = {"one": Dense(2, 1), "two": Dense(2, 1, input_quantizer=None)}, np.float32([[3, -5]])
    for name, layer in layers.items():
        bnn.export(layer, tmp_path / f"{name}.c", x, class_names=[name])
    body = "float x[] = {3, -5}, y[2]; one_predict(x, y, 1); two_predict(x, y + 1, 1);"
    printing = 'printf("%g %g %s", y[0], y[1], two_class_names[0]);'
    includes = '#include <stdio.h>\n#include "one.h"\n#include "two.h"\n'
    (tmp_path / "main.cpp").write_text(f"{includes}int main() {{ {body} {printing} }}")
    _toolchains.call(tmp_path, "gcc", "main.cpp", "one.c", "two.c", "-lm")
    by_jax = [f"{layer(x).item():g}" for layer in layers.values()]
    assert _toolchains.call(tmp_path, "./a.out").split() == [*by_jax, "two"]


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (jnp.sort, "`sort`"),
        (jnp.sin, "`sin`"),
        (lambda y: y.argmax(1), "`argmax` with a result in int32"),
        (lambda y: y.astype(jnp.float16), "float16"),
        (lambda y: y[:, jnp.array([0, 1, 3])], "not evenly spaced"),
        (lambda y: jnp.einsum("bi,bj->bij", y, y), "attention"),
        (lambda x: jnp.where(jnp.isnan(x), 0, 2 * x), "a test for NaN"),
        (lambda x: jnp.where(jnp.isfinite(x), x, 0), "`is_finite`"),
        (lambda y: nnx.max_pool(y.reshape(-1, 1, 2, 2, 1), (2, 2, 2), padding="SAME"), "pool over 3 axes"),
        (lambda y: y.T, "first axis is not the batch"),
        (lambda y: y - y.mean(0), "`reduce_sum` over the batch"),
        (lambda y: jnp.flip(y, 0), "`rev` over the batch"),
        (lambda y: y.reshape(4, -1).T, "`reshape` over the batch"),
        (lambda y: y / y.shape[0], "a count over the batch"),
        (lambda y: y + jnp.arange(y.shape[0])[:, None], "`iota` over the batch"),
        (lambda y: jax.lax.pad(y, 0.0, [(1, -1, 0), (0, 0, 0)]), "`pad` over the batch"),
    ],
)
def test_the_rest_is_refused_by_name(wire, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}.*C export lacks"):
        bnn.export(Wiring(lambda x, layer: wire(layer(x)), Dense(4, 4)), tmp_path / "net.c", normal(0, 1, 4))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "class_names", "message"),
    [
        *((name, None, "named after the file") for name in ("2net.c", 'a"b.c', "modèle.c")),
        *(("net.c", names, "must list 2 names") for names in ("ab", ["a"], ["a", "b\0"])),
    ],
)
def test_bad_names(name, class_names, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bnn.export(Dense(4, 2), tmp_path / name, normal(0, 1, 4), class_names=class_names)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("own", ["main.c", "main.h"])
def test_the_users_own_code_is_kept(own, tmp_path):
    (tmp_path / own).write_text("int mine;")
    with pytest.raises(FileExistsError, match=own):
        bnn.export(Dense(4, 2), tmp_path / "main.c", normal(0, 1, 4))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["int mine;"]


def test_the_check_catches_a_wrong_kernel_and_keeps_the_old_files(tmp_path, monkeypatch):
    layer, x, kernels = Dense(40, 2), normal(0, 3, 40), source._kernels()
    bnn.export(layer, tmp_path / "net.c", x)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(source, "_kernels", lambda: kernels.replace("terms - weight", "terms + weight"))
    with pytest.raises(ValueError, match="outputs differ"):
        bnn.export(layer, tmp_path / "net.c", x, class_names=["a", "b"])
    monkeypatch.setenv("CC", "gcc --no-such-flag")
    with pytest.raises(ValueError, match="Set CC to a compiler for this machine.*no-such-flag"):
        bnn.export(layer, tmp_path / "net.c", x)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before and len(before) == 2


def test_with_no_compiler_nothing_is_written_unless_the_check_is_off(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as bare:
        bare.setenv("PATH", "")
        bare.delenv("CC", raising=False)
        with pytest.raises(SystemExit, match="no C compiler was found.*--no-check"):
            run_tiny("export", FIXTURES / "v4" / "run", tmp_path / "digits.c")
        assert not list(tmp_path.iterdir())
        run_tiny("export", FIXTURES / "v4" / "run", tmp_path / "digits.c", "--no-check")
    assert "checked" not in capsys.readouterr().out
    described = json.loads(re.search(r"/\* classifier: (.*) \*/", (tmp_path / "digits.h").read_text())[1])
    assert described["classes"] == list("0123456789") and described["shape"] == [8, 8, 1]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist")
def test_from_fashion_mnist_to_the_program_in_the_docs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train, export = (line.split() for line in re.findall(r"^\$ bamsprod (.*)", shipping.PAGE.read_text(), re.MULTILINE))
    run(*train, "--steps", 200)
    run(*export)
    images, in_c = shipping.from_the_docs(tmp_path)
    np.save("images.npy", images)
    capsys.readouterr()
    run("predict", "run", "images.npy")
    assert in_c == [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    assert (len(in_c), len(set(in_c))) == (10000, 10)
