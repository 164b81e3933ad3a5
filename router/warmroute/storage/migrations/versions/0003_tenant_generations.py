"""Tells a tenant from an earlier one of the same name."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("tenants", Column("generation", Text, nullable=False, server_default=""))
