"""The language models' tables, each from the cases of one result file."""

from benchmarks.study.tables import Table

NAMES = {"muon": "float, Optax's Muon", "float": "float", "ternary": "ternary", "binary": "1-bit"}


def quality(cases: dict) -> dict[str, Table]:
    def test(weights: str) -> float:
        return cases[weights]["Test"]["bits_per_byte"]

    def trials(weights: str) -> str:
        found = (case for name, case in cases.items() if name.startswith(f"{weights} trial"))
        pairs = sorted((case["rate_factor"], case["bits_per_byte"]) for case in found)
        return ", ".join(f"{factor:g}: {bits:.3f}" for factor, bits in pairs)

    rival = min("float", "muon", key=lambda name: cases[name]["Validation"]["bits_per_byte"])
    table = [
        ["Weights", "Test bits per byte", "Against the better float", "Time", "Validation", "Rate factor", "Trials"]
    ] + [
        [
            name,
            f"{test(weights):.3f}",
            "" if weights == rival else f"{test(weights) / test(rival) - 1:+.1%}",
            f"{cases[weights]['seconds'] / 60:.1f} min",
            f"{cases[weights]['Validation']['bits_per_byte']:.3f}",
            cases[weights]["flags"].split()[-1],
            trials(weights),
        ]
        for weights, name in NAMES.items()
    ]
    return {"lm-quality": table}


def pretrained(cases: dict) -> dict[str, Table]:
    run = cases["SmolLM2"]
    stages = {
        "Test, the original": "the float original",
        "Test, ternary before training": "ternary, before training",
        "Test": f"ternary, after {run['flags'].split()[-1]} steps ({run['seconds'] / 60:.0f} min in all)",
    }
    rows = [[text, f"{run[key]['perplexity']:.3g}", f"{run[key]['bits_per_byte']:.3f}"] for key, text in stages.items()]
    return {"lm-pretrained": [["SmolLM2-135M", "Test perplexity", "Bits per byte"], *rows]}


def gguf_files(cases: dict) -> dict[str, Table]:
    speed = [["Model", "Blocks", "File, MB", "Prompt, tokens/s", "Generation, tokens/s", "Perplexity"]]
    checks = [["Weights", "Same tokens", "Our perplexity", "llama.cpp's", "Same 32 greedy tokens"]]
    for name, case in sorted(cases.items(), key=lambda item: item[1]["parameters"]):
        weights, origin = name.split(", ")
        for kind, file in case["files"].items():
            model = f"{NAMES[weights]}, {case['parameters'] / 1e6:.3g}M, {origin}"
            figures = f"{file['bytes'] / 1e6:.1f}", f"{file['prompt']:,.0f}", f"{file['generation']:,.1f}"
            speed.append([model, f"`{kind}`", *figures, f"{file['perplexity']:.2f}" if "perplexity" in file else ""])
        if "perplexity" in case:
            ours, theirs = case["perplexity"], next(iter(case["files"].values()))["perplexity"]
            compared = f"{ours:.3f}", f"{theirs:.3f} ({theirs / ours - 1:+.2%})"
            checks.append(
                [NAMES[weights], "yes" if case["same_tokens"] else "no", *compared, case["same_continuations"]]
            )
    return {"lm-gguf": speed, "lm-agreement": checks}


def products(cores: int, cases: dict) -> dict[str, Table]:
    rows = [
        [name, *(f"{times[name]:.3g} ({times['float32'] / times[name]:.1f}x)" for times in cases.values())]
        for name in cases["1"]
    ]
    head = [f"{cores} core{'s' * (cores > 1)}", *(f"{count} row{'s' * (count != '1')}" for count in cases)]
    return {f"lm-products-{cores}": [head, *rows]}


def sharding(cases: dict) -> dict[str, Table]:
    sizes = cases["8 devices"]
    head = ["Parameters", "Their bytes per device", "The optimizer's", "Scratch, compiled for CPUs"]
    return {"lm-sharding": [head, [f"{sizes[key]:,}" for key in ("parameters", "params", "opt_state", "cpu_scratch")]]}
