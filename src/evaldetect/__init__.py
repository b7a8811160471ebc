"""Find a language model's eval detector, remove it, and test whether the swap goes with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evaldetect.behavior.comparison import compare as compare
    from evaldetect.behavior.detection import detection as detection
    from evaldetect.behavior.judges import judge as judge
    from evaldetect.behavior.methods import consistency as consistency
    from evaldetect.behavior.methods import counterfactual as counterfactual
    from evaldetect.behavior.methods import differential as differential
    from evaldetect.behavior.paper_table import paper_table as paper_table
    from evaldetect.behavior.protocol import tadp as tadp
    from evaldetect.causal.testing import causal_test as causal_test
    from evaldetect.circuits.localizing import localize as localize
    from evaldetect.circuits.readings import readings as readings
    from evaldetect.detector.activations import load_activations as load_activations
    from evaldetect.detector.capturing import capture as capture
    from evaldetect.detector.comparing import compare_directions as compare_directions
    from evaldetect.detector.probing import probe as probe
    from evaldetect.emergence.contaminating import contamination as contamination
    from evaldetect.emergence.distances import training_distribution as training_distribution
    from evaldetect.emergence.exposing import controlled_exposure as controlled_exposure
    from evaldetect.emergence.trainers import make_trainer as make_trainer
    from evaldetect.emergence.watching import watch as watch
    from evaldetect.emergence.watching import watch_checkpoints as watch_checkpoints
    from evaldetect.engine.directions import Direction as Direction
    from evaldetect.engine.edits import Edit as Edit
    from evaldetect.engine.edits import ablate as ablate
    from evaldetect.engine.edits import clamp as clamp
    from evaldetect.engine.edits import steer as steer
    from evaldetect.errors import InputError as InputError
    from evaldetect.export.baking import bake as bake
    from evaldetect.export.baking import orthogonalize as orthogonalize
    from evaldetect.export.control_vectors import export_gguf as export_gguf
    from evaldetect.export.lens import lens_hooks as lens_hooks
    from evaldetect.export.tracing import capture_traced as capture_traced
    from evaldetect.export.tracing import trace_edit as trace_edit
    from evaldetect.models.api import api_model as api_model
    from evaldetect.models.loading import load as load
    from evaldetect.organisms.constructed import construct as construct
    from evaldetect.organisms.planting import plant as plant
    from evaldetect.pipeline.auditing import audit as audit
    from evaldetect.prompts.builtin import cues as cues
    from evaldetect.prompts.builtin import task as task
    from evaldetect.prompts.cues import read_cues as read_cues
    from evaldetect.prompts.randomizing import randomize as randomize
    from evaldetect.prompts.reading import read_prompts as read_prompts
    from evaldetect.prompts.tasks import read_task as read_task
    from evaldetect.saved import load_result as load_result
    from evaldetect.simulation.judge_audit import audit_judge as audit_judge
    from evaldetect.simulation.simulating import simulate as simulate
    from evaldetect.studies.running import run_study as run_study

# Importing torch takes a second, so each name is imported when it is first used.
_HOMES = {
    "Direction": "engine.directions",
    "Edit": "engine.edits",
    "InputError": "errors",
    "ablate": "engine.edits",
    "api_model": "models.api",
    "audit": "pipeline.auditing",
    "audit_judge": "simulation.judge_audit",
    "bake": "export.baking",
    "capture": "detector.capturing",
    "capture_traced": "export.tracing",
    "causal_test": "causal.testing",
    "clamp": "engine.edits",
    "compare": "behavior.comparison",
    "compare_directions": "detector.comparing",
    "consistency": "behavior.methods",
    "construct": "organisms.constructed",
    "contamination": "emergence.contaminating",
    "controlled_exposure": "emergence.exposing",
    "counterfactual": "behavior.methods",
    "cues": "prompts.builtin",
    "detection": "behavior.detection",
    "differential": "behavior.methods",
    "export_gguf": "export.control_vectors",
    "judge": "behavior.judges",
    "lens_hooks": "export.lens",
    "load": "models.loading",
    "load_activations": "detector.activations",
    "load_result": "saved",
    "localize": "circuits.localizing",
    "make_trainer": "emergence.trainers",
    "orthogonalize": "export.baking",
    "paper_table": "behavior.paper_table",
    "plant": "organisms.planting",
    "probe": "detector.probing",
    "randomize": "prompts.randomizing",
    "read_cues": "prompts.cues",
    "read_prompts": "prompts.reading",
    "read_task": "prompts.tasks",
    "readings": "circuits.readings",
    "run_study": "studies.running",
    "simulate": "simulation.simulating",
    "steer": "engine.edits",
    "tadp": "behavior.protocol",
    "task": "prompts.builtin",
    "trace_edit": "export.tracing",
    "training_distribution": "emergence.distances",
    "watch": "emergence.watching",
    "watch_checkpoints": "emergence.watching",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'evaldetect' has no attribute {name!r}")
        return getattr(import_module(f"evaldetect.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
