"""Names who made each change, and gives a key limits of its own."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("audit", Column("actor", Text))
    op.add_column("api_keys", Column("budget", Double))
    op.add_column("api_keys", Column("budget_period", Text, nullable=False, server_default="month"))
    op.add_column("api_keys", Column("requests_per_minute", BigInteger))
    op.add_column("api_keys", Column("tokens_per_minute", BigInteger))
