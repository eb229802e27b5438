"""Rows written as a table."""

import csv
import io
import json


def table(rows, cell=json.dumps, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else cell(v) for k, v in row.items()} for row in rows)
    return text.getvalue()
