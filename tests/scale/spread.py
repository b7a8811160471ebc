"""An ordinary script, with a log of the packs that each process ran.

spread.py FOLDER [RANK_TO_KILL]
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import tiny
import wired

import evaldetect as ed
from evaldetect.engine import decode, packs
from evaldetect.engine.run import Run

STAGES = ("capture", "sweep", "generate", "tadp")


def study(model, enter=lambda stage: None):
    prompts = wired.cues(families=6).cross(wired.task("A"))
    edits = [ed.steer(tiny.direction(n), 1, tokens="all") for n in range(3)]
    sampling = {"max_new_tokens": 3, "temperature": 1, "edits": edits}
    task = wired.task("A", metric="words")
    stages = (
        lambda: ed.capture(model, prompts).values.tolist(),
        lambda: model.score(prompts, "A", edits=edits).tolist(),
        lambda: [[list(r.tokens) for r in each] for each in model.generate(prompts, **sampling)],
        lambda: ed.tadp(model, task, cues=wired.cues(), max_prompts=48).model_dump_json(),
    )
    return {name: enter(name) or stage() for name, stage in zip(STAGES, stages, strict=True)}


def main(folder, victim=None):
    rank, stage = os.environ["RANK"], []
    packs.PACK_NODES, decode._MOST_ROWS = 400, 48

    def logged(work):
        def run(self, *arguments):
            if rank == victim and stage[-1] == "sweep" and "sweep" in log.read_text():
                os.kill(os.getpid(), signal.SIGKILL)  # with a pack claimed and unfinished
            # Tiny packs end at once, so each process waits until the other has one too.
            Path(folder, f"{rank}-{stage[-1]}").touch()
            deadline = time.monotonic() + 5
            while (
                len(list(Path(folder).glob(f"?-{stage[-1]}"))) < 2 and time.monotonic() < deadline
            ):
                time.sleep(0.01)
            found = work(self, *arguments)
            name = [hash(tuple(self._sequences)), [a for a in arguments if isinstance(a, list)][-1]]
            with log.open("a") as file:
                file.write(json.dumps([stage[-1], name]) + "\n")
            return found

        return run

    log = Path(folder, f"log-{rank}")
    log.touch()
    Run.pack, decode.Generation._decode = logged(Run.pack), logged(decode.Generation._decode)
    Path(folder, f"result-{rank}").write_text(json.dumps(study(tiny.model(), stage.append)))


if __name__ == "__main__":
    main(*sys.argv[1:])
