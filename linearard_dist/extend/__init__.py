"""`linearard extend`: turns what the user asked for (a request) into everything a job trains by (a recipe).

request       the request's keys
resolve       the entry point: request -> recipe
loading       puts the models on their devices for that
scaling       chooses the RoPE scaling
auto_recipe   chooses the stages, the corpora and what is tuned
batch_growth  grows its batches with the job's ranks
synthetic     has the teacher generate training text, with `quiz`
sampling      samples that text, each row from its own seed
sampling_pool shares the sampling among the job's ranks
rerun         a request for a run that has begun: reuse its choices, or refuse
describe      the choices, in words
"""
