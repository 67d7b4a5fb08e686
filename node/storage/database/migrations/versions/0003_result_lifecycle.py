"""Give each meaning of `due_at` a column, and record each result's state and inputs."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_ENUM = sa.String(32)
_RESULTS = sa.table(
    "results",
    *map(sa.column, ("id", "scan_id", "signed", "prior_study_uid")),
    *(sa.column(name, sa.JSON()) for name in ("analysis", "instance_ids", "prior_warnings")),
    sa.column("review", sa.JSON(none_as_null=True)),
)
_INSTANCES = sa.table("objects", *map(sa.column, ("id", "scan_id", "sop_instance_uid", "received_at")))
_DELIVERIES_OF = """object_id IN (SELECT o.id FROM result_objects o JOIN results r ON r.id = o.result_id
    WHERE o.type != 'rejection' AND {})"""


def upgrade() -> None:
    _upgrade_scans()
    _upgrade_instances()
    _upgrade_results()
    _upgrade_deliveries()
    op.add_column("reviews", sa.Column("result_number", sa.Integer()))
    op.execute(
        """UPDATE reviews SET result_number = (SELECT max(number) FROM results WHERE scan_id = reviews.scan_id)
        WHERE scan_id IN (SELECT id FROM scans WHERE review != 'none' AND state = 'analysed')"""
    )
    # A signed result used to outlive the retraction of its prior. Its scan now gets the next result.
    op.execute(
        """UPDATE scans SET state = 'queued', queued_at = changed_at WHERE state = 'analysed'
        AND id IN (SELECT scan_id FROM results WHERE state = 'retracted')
        AND id NOT IN (SELECT scan_id FROM results WHERE state = 'current')"""
    )
    for column in ("at", "action", "scan_id"):
        op.create_index(f"ix_audit_{column}", "audit", [column])
    op.create_table(
        "archive_priors",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("scan_id", sa.Integer(), nullable=False),
        sa.Column("file", sa.String(), nullable=False),
        sa.Column("header", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["scan_id"], ["scans.id"], name="fk_archive_priors_scan_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_archive_priors"),
    )
    op.create_index("ix_archive_priors_scan_id", "archive_priors", ["scan_id"])


def _upgrade_scans() -> None:
    op.alter_column("scans", "due_at", new_column_name="changed_at")
    for column in (
        sa.Column("wait_until", sa.DateTime()),
        sa.Column("queued_at", sa.DateTime()),
        sa.Column("input_version", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("view_version", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("archive_state", _ENUM, nullable=False, server_default="not_requested"),
        sa.Column("reopened_reason", sa.String()),
        sa.Column("flag", sa.String()),
    ):
        op.add_column("scans", column)
    op.execute("UPDATE scans SET wait_until = changed_at WHERE state = 'waiting'")
    op.execute("UPDATE scans SET queued_at = changed_at WHERE state = 'queued'")
    op.execute(
        """UPDATE scans SET reopened_reason = (SELECT 'This scan changed after ' || signed_by || ' signed it.'
        FROM reviews WHERE scan_id = scans.id) WHERE review = 'none' AND state NOT IN ('skipped', 'retracted')"""
    )


def _upgrade_instances() -> None:
    with op.batch_alter_table("objects") as table:
        table.drop_index("ix_objects_scan_id_turn")
        table.drop_column("turn")
        for name in ("assigned", "damaged", "held"):
            table.add_column(sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
        table.add_column(sa.Column("pixel_source_id", sa.Integer()))
        table.add_column(sa.Column("rejection_note", sa.JSON()))
        table.create_index("ix_objects_scan_id", ["scan_id"])
        table.create_index("ix_objects_assigned_id", ["assigned", "id"])
    op.execute(
        """UPDATE objects SET assigned = TRUE, damaged = (CAST(header AS TEXT) LIKE '%"damaged": "yes"%') IS TRUE
        OR scan_id IN (SELECT id FROM scans WHERE reason LIKE 'a damaged copy of %') WHERE scan_id IS NOT NULL"""
    )


def _upgrade_results() -> None:
    with op.batch_alter_table("results") as table:
        table.add_column(sa.Column("state", _ENUM, nullable=False, server_default="current"))
        table.add_column(sa.Column("instance_ids", sa.JSON(), nullable=False, server_default="[]"))
        table.add_column(sa.Column("review", sa.JSON()))
        table.add_column(sa.Column("prior_study_uid", sa.String()))
        table.add_column(sa.Column("prior_result_id", sa.Integer()))
        table.add_column(sa.Column("prior_warnings", sa.JSON(), nullable=False, server_default="[]"))
        table.create_foreign_key(
            "fk_results_prior_result_id", "results", ["prior_result_id"], ["id"], ondelete="SET NULL"
        )
        table.create_index("ix_results_prior_result_id", ["prior_result_id"])
        table.create_index("ix_results_prior_study_uid", ["prior_study_uid"])
    later = "SELECT 1 FROM results other WHERE other.scan_id = results.scan_id AND other.number"
    op.execute(
        f"""UPDATE results SET state = CASE
        WHEN scan_id IN (SELECT id FROM scans WHERE state = 'retracted')
            OR prior_scan_id IN (SELECT id FROM scans WHERE state = 'retracted') THEN 'retracted'
        WHEN EXISTS ({later} > results.number AND (other.signed OR NOT results.signed)) THEN 'superseded'
        ELSE 'current' END,
        prior_result_id = (SELECT max(other.id) FROM results other
            WHERE other.scan_id = results.prior_scan_id AND other.id < results.id)"""
    )
    op.execute(
        f"""UPDATE results SET state = 'draft'
        WHERE state = 'current' AND EXISTS ({later} < results.number AND other.state = 'current')"""
    )
    connection = op.get_bind()
    for result_id in connection.scalars(sa.select(_RESULTS.c.id)).all():
        is_result = _RESULTS.c.id == result_id
        connection.execute(_RESULTS.update().where(is_result).values(_recover_inputs(connection, is_result)))


def _recover_inputs(connection: sa.Connection, is_result: sa.ColumnElement[bool]) -> dict[str, Any]:
    """Derive the inputs of a result from its analysis and from the instances that had been received by then."""
    columns = _RESULTS.c.scan_id, _RESULTS.c.signed, _RESULTS.c.analysis
    scan_id, signed, analysis = connection.execute(sa.select(*columns).where(is_result)).one()
    created_at = sa.select(sa.column("created_at")).select_from(_RESULTS).where(is_result).scalar_subquery()
    received = sa.select(sa.func.max(_INSTANCES.c.id)).group_by(_INSTANCES.c.sop_instance_uid)
    received = received.where(_INSTANCES.c.scan_id == scan_id, _INSTANCES.c.received_at <= created_at)
    boxes = {view["view"]: [[item["class"], item["box"]] for item in view["findings"]] for view in analysis["views"]}
    return {
        "instance_ids": sorted(connection.scalars(received)),
        "review": {"boxes": boxes, "superscan": analysis["superscan"]} if signed else None,
        "prior_study_uid": (analysis["comparison"] or {}).get("prior_study_uid"),
        "prior_warnings": [warning for warning in analysis["warnings"] if warning.startswith("The archive ")],
    }


def _upgrade_deliveries() -> None:
    op.add_column("deliveries", sa.Column("next_attempt_at", sa.DateTime()))
    op.add_column("deliveries", sa.Column("unconfirmed", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("deliveries", sa.Column("withdrawal", _ENUM))
    # Only an error without an attempt shows that no association was ever established.
    op.execute("UPDATE deliveries SET unconfirmed = sent_at IS NULL AND (attempts > 0 OR last_error IS NULL)")
    of_retracted, of_obsolete = (_DELIVERIES_OF.format(f"r.state {test}") for test in ("= 'retracted'", "!= 'current'"))
    op.execute(f"UPDATE deliveries SET withdrawal = 'rejection' WHERE NOT withdrawn AND {of_retracted}")
    op.execute(f"UPDATE deliveries SET state = 'cancelled' WHERE state = 'pending' AND {of_obsolete}")
    op.execute("UPDATE deliveries SET state = 'sent' WHERE state = 'cancelled' AND sent_at IS NOT NULL")
    with op.batch_alter_table("deliveries") as table:
        table.drop_index("ix_deliveries_state_destination_due_at")
        table.drop_column("due_at")
        table.drop_column("withdrawn")
        table.create_index("ix_deliveries_state_destination", ["state", "destination"])
        table.create_index("ix_deliveries_withdrawal", ["withdrawal"])
