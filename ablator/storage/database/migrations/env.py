"""Alembic's entry point. `connection.migrate` passes it a connection with an open transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
