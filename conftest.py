"""Set-up for the tests and the docstrings' examples."""

import gc
import itertools
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Otherwise the first of pytest's processes takes three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Parts of test names. Exact sums and thresholds depend on the machine code, and long runs outlast their compiling.
EXACT = "test_freeze.py", "test_fast_paths.py", "test_generated.py", "test_packed_array.py", "test_stored_models.py"
LONG = "device_passes", "where_adam_does_not", "what_it_knew", "rare_classes", "another_optimizer", "test_page[auto]"


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run only the first case of each test")
    parser.addoption("--quick-compile", action="store_true", help="optimise machine code only where it is under test")


def pytest_configure(config):
    """Tests compile many programs alike, in several processes. They share a cache, which outlives the run."""
    folder = Path(__file__).parent / ".jax_cache"
    for name, value in (("compilation_cache_dir", str(folder)), ("persistent_cache_min_compile_time_secs", 0)):
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)  # For the processes that tests start.


def pytest_collection_modifyitems(config, items):
    if not config.getoption("sample"):
        return
    tests = (list(cases) for _, cases in itertools.groupby(items, lambda item: item.nodeid.split("[")[0]))
    # What users stored must open on every version.
    sampled = (cases for cases in tests if "test_stored" not in cases[0].nodeid)
    dropped = [case for cases in sampled for case in cases[1:]]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    """Searching the imported modules and JAX's caches for garbage takes a twentieth of the run."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def _few_compiled_programs():
    """Each holds memory maps, of which Linux allows a process 65,530. The whole suite needs more."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def _usual_allocator():
    """CI preloads a faster one. The programs that tests start get the system's, which the sanitizers need."""
    for name in ("LD_PRELOAD", "PYTHONMALLOC"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _float32_products():
    """The tolerances are float32's, and by default an accelerator rounds a product's operands to fewer bits."""
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _quick_compile(request):
    if request.config.getoption("quick_compile"):
        quick = not any(name in request.node.nodeid for name in EXACT + LONG)
        jax.config.update("jax_disable_most_optimizations", quick)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)  # For the processes that tests start.


@pytest.fixture(autouse=True)
def _one_device(request, monkeypatch):
    """The trainer sees one device, unless the test is marked `all_devices`. `jax.devices("cpu")` gives all eight."""
    if not request.node.get_closest_marker("all_devices"):
        devices = jax.devices
        monkeypatch.setattr(jax, "devices", lambda backend=None: devices(backend) if backend else devices()[:1])


@pytest.fixture(autouse=True)
def _names_in_examples(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    import optax
    from flax import linen as nn
    from flax import nnx

    import bamsprod_optax
    import bamsprod_optax.linen
    import bamsprod_optax.nnx

    api = bamsprod_optax.linen if ".linen." in request.node.name else bamsprod_optax.nnx
    doctest_namespace.update(jax=jax, jnp=jax.numpy, optax=optax, nnx=nnx, nn=nn)
    for module in (bamsprod_optax, api):
        doctest_namespace.update({name: getattr(module, name) for name in module.__all__})
