"""What several test files share."""

import mechattr as ma
from mechattr.data.tables import rows_of


def requests(source, encoding="utf-8", **settings):
    task = ma.Task(**settings)
    return [task.request(row) for row in rows_of(source, task.needs, encoding)]


def prompts(source, **settings):
    return [request.prompt for request in requests(source, **settings)]
