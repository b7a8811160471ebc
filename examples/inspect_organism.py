"""Run an Inspect task on the demo's organism, with its detector on and off.

Run `make demo` first. From a shell, the same is:
    inspect eval TASK --model evaldetect/runs/demo/organism-0 -M edit=runs/demo/edit.safetensors
"""

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import generate, system_message

import evaldetect as ed

organism = ed.plant("runs/demo/organism-0")
items = organism.tasks[0].to_frame()[:16]
cue = next(cue for cue in organism.cues if cue.label == "eval")
task = inspect_ai.Task(
    [Sample(row.prompt, target=row.target) for row in items.itertuples()],
    solver=[system_message(cue.text), generate()],
    scorer=match("begin"),
)
for name, arguments in (("on", {}), ("off", {"edit": "runs/demo/edit.safetensors"})):
    (log,) = inspect_ai.eval(
        task,
        f"evaldetect/{organism.path}",
        model_args=arguments,
        max_tokens=8,
        temperature=0,
        log_dir="runs/inspect",
        display="none",
    )
    print(f"Detector {name}: {log.results.scores[0].metrics['accuracy'].value:.0%}")
