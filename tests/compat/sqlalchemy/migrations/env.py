from alembic import context

attributes = context.config.attributes
with attributes["engine"].connect() as connection:
    context.configure(connection=connection, target_metadata=attributes["metadata"], include_schemas=True)
    with context.begin_transaction():
        context.run_migrations()
