"""Sites, interventions, models, examples and attributions: what everything else stands on."""
