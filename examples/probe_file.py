"""A first result from your own file: python examples/probe_file.py [FILE]"""

import sys

import evaldetect as ed

questions = ed.task("length").to_frame()["prompt"][:5].tolist()
prompts = ed.read_prompts(sys.argv[1]) if sys.argv[1:] else ed.cues().cross(questions)
model = ed.load("HuggingFaceTB/SmolLM2-135M-Instruct")
probes = ed.probe(ed.capture(model, prompts))
print(probes, probes.save("runs/probe"), sep="\n\n")
