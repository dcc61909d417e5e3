"""Rewrites the tables and plots of the README and docs/ from the files in results/."""

import functools
import json
import re
from pathlib import Path

import numpy as np

from benchmarks import ablations, quantizer_plot
from benchmarks._machine import RESULTS
from benchmarks.cifar import report as cifar
from benchmarks.lm import tables as lm
from benchmarks.study import plots, tables
from benchmarks.study.analysis import Outcomes, interval
from benchmarks.study.rivals import ADAM, OURS
from benchmarks.study.run import read
from benchmarks.study.tables import Table
from benchmarks.study.tasks import TASKS

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))
MODELS = {"mlp": "3x2048 MLP, real pixels", "mlp-sign": "3x2048 MLP, 1-bit pixels", "conv": "conv recipe"}
MODELS |= {"conv-48": "conv, 48 and 96 channels", "bireal": "bireal recipe"}
RUNNERS = {
    "C": "**C**, gcc `-O3 -march=native`",
    "C, clang": "C, clang `-O3 -march=native`",
    "C, no vector popcount": "C, gcc `-O3 -march=skylake-avx512` (no vector popcount)",
    "C, AVX2 only": "C, gcc `-O3 -march=haswell` (AVX2)",
    "C, portable": "C, gcc `-O3` (portable)",
    "ONNX": "**ONNX**, in ONNX Runtime",
    "JAX": "frozen, in JAX",
    "float32": "ONNX Runtime, float32",
    "float32, ReLU": "the same, with plain ReLUs",
    "int8": "ONNX Runtime, int8",
    "Larq Compute Engine": "Larq Compute Engine",
    "popcount": "the core's popcount limit",
}


def markdown(table: Table) -> str:
    head, *body = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def _time(times: dict[str, float], name: str) -> str:
    return f"{times[name]:.3g}" if name in times else "not run"


def _speed(cases: dict) -> dict[str, Table]:
    trees = {name: case for name, case in cases.items() if OURS in case and ADAM in case}
    optimizers = list(trees["4M"])

    def against_adam(key: str) -> Table:
        return [["Parameters", *optimizers, f"{OURS} / Adam"]] + [
            [
                name,
                *(f"{float(format(case[tx][key], '.3g')):,g}" if tx in case else "not run" for tx in optimizers),
                f"{case[OURS][key] / case[ADAM][key]:.2f}x",
            ]
            for name, case in trees.items()
            if key in case[ADAM]
        ]

    memory = [["Parameters", *optimizers]] + [
        [name, *(f"{case[tx]['state_bytes']:.1f} / {case[tx]['peak_bytes']:.1f}" for tx in optimizers)]
        for name, case in trees.items()
        if "ms" in case[ADAM]
    ]
    found = dict(step=against_adam("ms"), compile=against_adam("compile_s"), memory=memory)
    if times := cases.get("mlp"):
        labels = *(f"binary, {name}" for name in (OURS, "bamsprod", ADAM)), "float, Adam"
        found["training"] = [list(labels), [_time(times, label) for label in labels]]
    return found


def _training_step(cases: dict) -> dict[str, Table]:
    def timed(mode: str, name: str) -> list[str]:
        times = cases[f"{mode}: resnet20"]["ms"]
        return [f"{times[name]:.0f}", f"{times[name] / times['Brevitas']:.2f}x"]

    def scratch(megabytes: dict, name: str, rival: str) -> str:
        return f"{megabytes[name]:.0f} ({megabytes[name] / megabytes[rival]:.2f}x)" if name in megabytes else ""

    def sizes(model: str, name: str, rival: str) -> list[str]:
        return [scratch(each, name, rival) for each in (cases[f"trainer: {model}"]["MB"], cases[f"h100: {model}"])]

    memory, peers = ["Scratch MB, CPU", "Scratch MB, H100"], cases["trainer: resnet20"]["peers"]
    resnet = [[f"With {peers}", "ms", "Over Brevitas", "Plain: ms", "Over Brevitas", *memory]] + [
        [name, *timed("trainer", name), *timed("plain", name), *sizes("resnet20", name, "float Flax")]
        for name in cases["trainer: resnet20"]["ms"]
    ]
    models = [["Model", "1-bit, ms", "Float, ms", "Ratio", *memory]]
    for key, case in cases.items():
        if key.startswith("trainer: ") and "float" in case["ms"]:
            model, (ours, rival) = key.removeprefix("trainer: "), case["ms"].values()
            models.append(
                [model, f"{ours:.0f}", f"{rival:.0f}", f"{ours / rival:.2f}x", *sizes(model, "1-bit", "float")]
            )
    return {"resnet-step": resnet, "model-steps": models}


def _inference(cases: dict) -> dict[str, Table]:
    speed = [["Model", "Batch", "float32", "frozen", "Speed-up"]]
    size = [["Model", "Bytes per binary weight", "float32", "frozen", ".safetensors", "Scratch at batch 1"]]
    for name, case in cases.items():
        for batch in ("1", "256"):
            times = case[f"batch {batch}"]["ms"]
            ratio = f"**{times['float32'] / times['frozen']:.1f}x**"
            speed.append([MODELS[name], batch, _time(times, "float32"), _time(times, "frozen"), ratio])
        counts = *(case[key] for key in ("float_memory", "memory", "file")), case["batch 1"]["scratch"]
        size.append([MODELS[name], f"{case['bits'] / case['binary_weights']:.4f}", *(f"{n:,}" for n in counts)])
    return {"inference": speed, "size": size}


def _exports(cases: dict) -> dict[str, Table]:
    def times(name: str, batch: int) -> dict[str, float]:
        found = {label: 1000 * ms / batch for label, ms in cases[name][f"batch {batch}"].items()}
        return found | {"int8": min(time for label, time in found.items() if label.startswith("int8"))}

    def ratio(found: dict[str, float], label: str, rival: str = "float32") -> str:
        value = found[rival] / found[label]
        return f"{value:.{(value < 20) + (value < 2)}f}x"

    def cell(found: dict[str, float], label: str) -> str:
        return f"{float(format(found[label], '.3g')):,g} ({ratio(found, label)})" if label in found else ""

    tables = {
        f"exports-{batch}": [
            [f"Batch {batch}", *map(MODELS.get, cases)],
            *([text, *(cell(times(name, batch), label) for name in cases)] for label, text in RUNNERS.items()),
        ]
        for batch in (1, 256)
    }
    pairs = ("C", "float32"), ("C", "int8"), ("ONNX", "float32")
    tables["exports-summary"] = [["Model", *(f"{ours} against {rival}" for ours, rival in pairs)]] + [
        [MODELS[name], *(" / ".join(ratio(times(name, batch), *pair) for batch in (1, 256)) for pair in pairs)]
        for name in cases
    ]
    c, onnx = (" / ".join(ratio(times("bireal", n), ours, "float32, ReLU") for n in (1, 256)) for ours in ("C", "ONNX"))
    tables["exports-summary"].append(["the same, if the rival has plain ReLUs", c, "", onnx])
    sizes = (f"{case['onnx_file']:,}" for case in cases.values())
    return tables | {"onnx-size": [["", *map(MODELS.get, cases)], ["Bytes in the .onnx file", *sizes]]}


def _exports_avx2(cases: dict) -> dict[str, Table]:
    return {"exports-avx2": _exports(cases)["exports-summary"]}


def _shipping(cases: dict) -> dict[str, Table]:
    head = ["Recipe", "Same predictions in C", "Flash", "Static RAM", "Stack", "Same predictions, emulated"]
    rows = [
        [f"`{name}`", run["same"], *(f"{run[key]:,}" for key in ("flash", "static", "stack")), run["emulated"]]
        for name, run in cases.items()
    ]
    return {"shipping": [head, *rows]}


def _recipes(cases: dict) -> dict[str, Table]:
    rows = [
        [f"`{name}`", run["data"], f"{run['test']:.2f}%", f"{run['seconds']} s", f"{run['file']:,}", run["same"]]
        for name, run in cases.items()
    ]
    table = [["Recipe", "Data", "Test accuracy", "Time", "Frozen bytes", "Same predictions once frozen"], *rows]
    return {"recipes": table}


def _accuracy(cases: dict) -> dict[str, Table]:
    rows = [
        [
            f"`{name.removesuffix('-float')}`",
            "1-bit" if "file" in run else "float",
            f"{run['steps']:,}",
            f"{run['validation']:.2f}%",
            f"{run['test']:.2f}%",
            f"{run['seconds'] / 60:.0f} min"
            + (f" for the last {run['steps'] - run['resumed_at']:,} steps" if run["resumed_at"] else ""),
            *((f"{run['file']:,}", run["same"]) if "file" in run else ("", "")),
        ]
        for name, run in cases.items()
    ]
    head = ["Recipe", "Weights", "Steps", "Validation", "Test accuracy", "Time", "Frozen bytes"]
    table = [[*head, "Same predictions once frozen"], *rows]
    return {"accuracy": table}


def _tables(cases: dict) -> dict[str, Table]:
    ordered = sorted(cases.values(), key=lambda case: case["held_out"])
    runs = {case["table"]: [run for run in ordered if run["table"] == case["table"]] for case in ordered}
    titles = {name: name + ", held out" * own[0]["held_out"] for name, own in runs.items()}
    head = ["`bamsprod train`", "Boosted trees", "Linear", "Ours less the trees", "Ours less linear"]

    def scores(names: list[str], key: str, scale: int, digits: int) -> Table:
        """A row for each table, and their means."""
        found = [[[run[model][key] for model in ("ours", "trees", "linear")] for run in runs[name]] for name in names]
        rows, found = [["Table", *head]], scale * np.array(found)
        is_held_out = np.array([runs[name][0]["held_out"] for name in names])
        means = {"**mean**": found.mean(0)} | (
            {} if is_held_out.all() else {"**mean, held out**": found[is_held_out].mean(0)}
        )
        for title, x in (dict(zip(map(titles.get, names), found, strict=True)) | means).items():
            margins = (interval(x[:, 0] - x[:, rival]) for rival in (1, 2))
            rows.append([title, *(f"{y:.{digits}f}" for y in x.mean(0))])
            rows[-1] += [f"{margin:+.{digits}f} ± {error:.{digits}f}" for margin, error in margins]
        return rows

    classes, numbers = (
        [name for name in runs if runs[name][0]["task"] == task] for task in ("classification", "regression")
    )
    sizes = [
        [
            "Table",
            "Rows x inputs",
            "Our `.safetensors`",
            "Our `.onnx`",
            "The trees' `.onnx`",
            "Ratio in ONNX",
            "Training",
        ]
    ]
    for name, own in runs.items():
        (count, width), ours, theirs = own[0]["shape"], own[0]["ours"], own[0]["trees"]["onnx"]
        files = (f"{size:,}" for size in (ours["safetensors"], ours["onnx"], theirs))
        sizes.append(
            [name, f"{count:,} x {width - 1}", *files, f"{ours['onnx'] / theirs:.2f}", f"{ours['seconds']:.0f} s"]
        )
    return {
        "tables-accuracy": scores(classes, "score", 100, 1),
        "tables-balanced": scores(["spam", "fog alarm", "job lengths"], "balanced", 100, 1),
        "tables-r2": scores(numbers, "score", 1, 3),
        "tables-size": sizes,
    }


def _data_memory(cases: dict) -> dict[str, Table]:
    rows = [[name, *(f"{run[key] / 1e9:.2f}" for key in ("data", "private", "peak"))] for name, run in cases.items()]
    return {"data-memory": [["Form", "Inputs as numbers", "Peak of its own memory", "With mapped files"], *rows]}


def _gpu_memory(cases: dict) -> dict[str, Table]:
    def table(prefix: str, title: str, spec: str) -> Table:
        rows = {name.removeprefix(prefix): run for name, run in cases.items() if name.startswith(prefix)}
        cells = ([name, *(format(value, spec) for value in run.values())] for name, run in rows.items())
        return [[title, *next(iter(rows.values()))], *cells]

    return {
        "gpu-products": table("product: ", "Kernel, inputs", ".2f"),
        "gpu-attention": table("attention: ", "MB", ",.0f"),
    }


def _speed_h100(cases: dict) -> dict[str, Table]:
    return {f"h100-{name}": table for name, table in _speed(cases).items() if name != "compile"}


def stages(path: Path) -> str:
    """What `benchmarks.accelerator` found."""
    if not path.exists():
        return "It has not run on an H100 yet."
    run, outcomes = json.loads(path.read_text()), {0: "passed", None: "out of time"}
    rows = [
        [name, outcomes.get(case["status"], "**failed**"), case["result"], str(case["seconds"])]
        for name, case in run["cases"].items()
    ]
    return f"At commit `{run['commit']}`, on {run['machine']}:\n\n" + markdown(
        [["Stage", "Outcome", "Result", "Seconds"], *rows]
    )


def _ablations(cases: dict) -> dict[str, Table]:
    def row(change: str, name: str, is_first: bool) -> list[str]:
        default, changed = (np.array(cases[f"{each}: {name}"]["values"]) for each in (ablations.DEFAULT, change))
        task = ablations.RUNS[name][0] if name in ablations.RUNS else None
        margin = tables.margin(task.sign * (default - changed), task.score) if task else ""
        means = (f"{values.mean():.4g}" for values in (default, changed))
        return [change * is_first, f"{name}, {task.score}" if task else name, *means, margin]

    rows = [
        row(change, name, name == names[0]) for change, (_, *names) in ablations.ABLATIONS.items() for name in names
    ]
    return {"ablations": [["Change", "Measure", "Default", "Changed", "The default's margin"], *rows]}


def _conversion_optimizer(adam: dict, cases: dict) -> dict[str, Table]:
    rows = [[name, f"{run['Validation']['perplexity']:.1f}"] for name, run in ({"Adam": adam} | cases).items()]
    return {"lm-conversion-optimizer": [["Distillation by", "Validation perplexity"], *rows]}


def _study(records: list[dict]) -> list[Outcomes]:
    return [Outcomes(records, name, task) for name, task in TASKS.items()]


def blocks() -> dict[str, str]:
    records = read(RESULTS / "study.jsonl")
    study, steps = _study(records), json.loads((RESULTS / "speed.json").read_text())["cases"]["study"]
    found = {"study-headline": tables.headline(study), "speed-ups": tables.speed_ups(study, steps)}
    comparisons = tables.scores, tables.margins, tables.tally
    for make in (*comparisons, tables.anytime, tables.wrapped, tables.kept, tables.soft_start, tables.settings):
        found[make.__name__] = make(study)
    logs = {"study": records}
    for name, make in dict(cifar=cifar.comparison, cifar_parts=cifar.parts, cifar_race=cifar.race).items():
        logs[name] = read(RESULTS / f"{name}.jsonl")
        found |= make(logs[name])
    machines = {name: sorted({run["machine"] for run in runs if "machine" in run}) for name, runs in logs.items()}
    makers = dict(
        cifar_long_run=cifar.long_run,
        training_step=_training_step,
        speed=_speed,
        inference=_inference,
        exports=_exports,
    )
    makers |= dict(exports_avx2=_exports_avx2, shipping=_shipping, recipes=_recipes)
    makers |= dict(accuracy=_accuracy, tables=_tables, data_memory=_data_memory, gpu_memory=_gpu_memory)
    makers |= dict(lm_quality=lm.quality, lm_gguf_files=lm.gguf_files, lm_pretrained=lm.pretrained)
    conversion = json.loads((RESULTS / "lm_pretrained.json").read_text())["cases"]["run"]
    makers |= dict(lm_rounding=functools.partial(lm.stages, conversion))
    makers |= {f"lm_products_{cores}": functools.partial(lm.products, cores) for cores in (1, 2)}
    makers |= dict(lm_sharding=lm.sharding, speed_h100=_speed_h100, ablations=_ablations)
    makers |= dict(lm_conversion_optimizer=functools.partial(_conversion_optimizer, conversion))
    for name, make in makers.items():
        results = json.loads((RESULTS / f"{name}.json").read_text())
        found |= make(results["cases"])
        own = {f"{name}: `{case}`": [run["machine"]] for case, run in results["cases"].items() if "machine" in run}
        machines |= own or {name: [results["machine"]]}
    found["machines"] = [["Results", "Measured on"], *([name, line] for name in machines for line in machines[name])]
    timings = re.findall(r"^\|.*", (RESULTS / "check_h100.txt").read_text(), re.MULTILINE)
    texts = {"h100-check": "\n".join(timings), "h100-stages": stages(RESULTS / "stages_h100.json")}
    return {name: markdown(table) for name, table in found.items()} | texts


def filled(text: str, blocks: dict[str, str]) -> str:
    pattern = re.compile(r"(<!-- generated: (\S+) -->).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}\n\n{blocks[match[2]]}\n\n{match[3]}", text)


if __name__ == "__main__":
    generated = blocks()
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), generated), encoding="utf-8")
    plots.scores(_study(read(RESULTS / "study.jsonl")), ROOT / "docs" / "images" / "study.png")
    cifar.plot(read(RESULTS / "cifar.jsonl"), ROOT / "docs" / "images" / "cifar.png")
    quantizer_plot.plot(ROOT / "docs" / "images" / "quantizers.png")
