"""`melrl export`."""

import argparse


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="melrl export", description="Write a run's model for others to load, with its tokenizer and a model card."
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="write a plain fp32 model in place of a PEFT adapter")
    parser.add_argument("--step", default="last", help="last (the default), best, or a step that has a checkpoint")
    parser.add_argument("--base", help="where the base model is now, if it has moved")
    options = parser.parse_args(arguments)

    from melrl.training.handover import export

    distance = export(options.run, options.out, merge=options.merge, step=options.step, base=options.base)
    print(f"Wrote {options.out}")
    if distance is not None:
        print(f"The merged model's logits are within {distance:.2g} of the trained model's, on a probe prompt.")
