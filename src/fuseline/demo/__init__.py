"""The example behind `fuseline demo`: a concept model that tells suspicious lung nodules from harmless ones."""

BATCH = 32
EPOCHS = 3
