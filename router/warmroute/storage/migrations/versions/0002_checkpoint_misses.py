"""Counts the tokens that a hybrid model missed for lack of a checkpoint."""

from alembic import op
from sqlalchemy import BigInteger, Column

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # The default also lets a replica of the last release go on writing during a rolling upgrade.
    for table in "key_usage", "tenant_usage":
        op.add_column(
            table, Column("missed_checkpoint_tokens", BigInteger, nullable=False, server_default="0")
        )
