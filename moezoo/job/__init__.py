"""From a recipe to a job: a model, its plan and its steps, with everything checked."""
