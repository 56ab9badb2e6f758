"""Attribution methods: `(model, example) -> Attribution`."""
