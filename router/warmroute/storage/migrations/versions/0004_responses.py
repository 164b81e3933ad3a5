"""Stored responses and their turns."""

from alembic import op
from sqlalchemy import Column, Double, LargeBinary, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "responses",
        Column("owner", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("expires_unix_s", Double, nullable=False, index=True),
        Column("record", LargeBinary, nullable=False),
    )
    op.create_table(
        "response_turns",
        Column("owner", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("parent_id", Text),
        Column("first_id", Text, nullable=False),
        Column("items", LargeBinary, nullable=False),
    )
    op.create_index("ix_response_turns_parent", "response_turns", ["owner", "parent_id"])
