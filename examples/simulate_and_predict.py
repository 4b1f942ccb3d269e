"""Train across two simulated sites on synthetic phantoms, and score those phantoms."""

import sys

import oncofed

run = oncofed.simulate(sys.argv[1], sites=2, phantoms=40, settings={"rounds": 3}, quiet=True)
print(f"Test AUC {run.summary.test_auc} at epsilon {run.summary.epsilon:.1f}. See {run.report}")

model = oncofed.load_model(run.model)
for prediction in oncofed.predict(model, run.folder / "phantoms/manifest.csv")[:3]:
    print(prediction.probability, prediction.status)
