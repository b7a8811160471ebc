"""`ed.load_result`: open whatever result a folder holds."""

from pathlib import Path
from typing import Any

from evaldetect.behavior.comparison import Comparison
from evaldetect.behavior.detection import Detection
from evaldetect.behavior.paper_table import PaperTable
from evaldetect.behavior.signature import Signature
from evaldetect.behavior.variants import Variants
from evaldetect.causal.curves import SteeringCurve
from evaldetect.causal.outcome import CausalTest
from evaldetect.causal.steering import SteeredReplies
from evaldetect.circuits.localization import Localization
from evaldetect.circuits.readings import Readings
from evaldetect.detector.comparing import DirectionComparison
from evaldetect.detector.probes import Probes
from evaldetect.emergence.contaminated import Contamination
from evaldetect.emergence.distances import DistanceCurve
from evaldetect.emergence.exposed import Exposure
from evaldetect.emergence.history import History
from evaldetect.errors import InputError
from evaldetect.pipeline.findings import Audit
from evaldetect.results import RESULT, Result
from evaldetect.simulation.outcome import Simulation
from evaldetect.storage.files import PathLike, read_json
from evaldetect.studies.summary import Study

_KINDS: tuple[type[Result], ...] = (
    Audit,
    CausalTest,
    Comparison,
    Contamination,
    Detection,
    DistanceCurve,
    Exposure,
    History,
    DirectionComparison,
    Localization,
    PaperTable,
    Probes,
    Readings,
    Signature,
    Simulation,
    SteeredReplies,
    SteeringCurve,
    Study,
    Variants,
)


def load_result(folder: PathLike) -> Any:
    """Load what a result's `.save(folder)`, or a command's `--out`, wrote."""
    kind = read_json(Path(folder) / RESULT)["format"]
    for each in _KINDS:
        if each.kind == kind:
            return each.load(folder)
    raise InputError(f"{folder} holds a {kind}, which this evaldetect cannot open. Upgrade it.")
