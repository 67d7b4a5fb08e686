"""Add each instance's index in its association, and index the queue by time of receipt."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("objects", sa.Column("turn", sa.Integer(), nullable=False, server_default="1"))
    op.drop_index("ix_objects_scan_id", "objects")
    op.create_index("ix_objects_scan_id_turn", "objects", ["scan_id", "turn"])
    op.drop_index("ix_scans_state", "scans")
    op.create_index("ix_scans_state_received_at", "scans", ["state", "received_at"])
