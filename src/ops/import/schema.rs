//! Giving the cluster the source's schema.

use std::path::PathBuf;

use super::Import;
use crate::backend::{Conn, Target};
use crate::error::{Error, Result, code};
use crate::ops::join::dump;
use crate::ops::queries::{json, text, texts};
use crate::sql::{quote, shape};

/// The users' triggers and rules, whose effects are in the log already, the checks that old rows may fail, and forced
/// row security. They are created once to see that they can be, and then held back until the cutover. A partition's copy of its parent's
/// trigger comes and goes with that, but has a state of its own.
const HELD_BACK: &str = "
    SELECT 'TRIGGER' AS kind, tgname AS name, tgrelid AS relation, CASE tgparentid WHEN 0 THEN pg_get_triggerdef(oid) END AS definition,
           tgenabled AS enabled, obj_description(oid, 'pg_trigger') AS remark
    FROM pg_catalog.pg_trigger WHERE NOT tgisinternal
    UNION ALL
    SELECT 'RULE', rulename, ev_class, pg_get_ruledef(oid), ev_enabled, obj_description(oid, 'pg_rewrite')
    FROM pg_catalog.pg_rewrite WHERE ev_type <> '1'
    UNION ALL
    SELECT 'CONSTRAINT', conname, conrelid, format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid)),
           NULL, obj_description(oid, 'pg_constraint')
    FROM pg_catalog.pg_constraint WHERE contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0
    UNION ALL
    SELECT 'FORCE', NULL, oid, format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', oid::regclass), NULL, NULL
    FROM pg_catalog.pg_class WHERE relforcerowsecurity";
/// Those of ALTER DATABASE and of ALTER ROLE ... IN DATABASE.
const SETTINGS: &str = "SELECT coalesce(json_agg(json_build_array(nullif(setrole, 0)::regrole::text, entry)), '[]')
    FROM pg_catalog.pg_db_role_setting JOIN pg_catalog.pg_database d ON d.oid = setdatabase, unnest(setconfig) entry
    WHERE datname = current_database() AND entry !~ '^default_transaction_read_only='";
const ON_TABLES: &str = "JOIN pg_catalog.pg_class c ON c.oid = relation AND c.oid >= 16384 AND relkind IN ('r', 'p')
    WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE (classid, objid, deptype) = ('pg_catalog.pg_class'::regclass, c.oid, 'e'))";

/// Gives the server's major version too.
pub(super) async fn dump(conn: &mut Conn, target: &Target, find: fn(u32) -> Option<PathBuf>) -> Result<(u32, String)> {
    let major = text(conn, "SELECT current_setting('server_version_num')::int / 10000").await?.parse().unwrap_or(0);
    Ok((major, dump::schema(&dump::program(major, find)?, &target.dialer, &target.credentials, false).await?))
}

impl Import<'_> {
    /// The script, and a digest that the import's own changes to the source leave as it is.
    pub(super) async fn read_schema(&mut self) -> Result<(String, String)> {
        let (_, script) = dump(&mut self.source, &self.request.source, self.request.find_pg_dump).await?;
        let statements = shape::statements(script.as_bytes(), true).into_iter().map(|range| &script[range]);
        let lasting: Vec<&str> = statements.filter(|sql| !sql.contains(" REPLICA IDENTITY ")).collect();
        let digest = crate::placement::hash::bytes(lasting.concat().as_bytes(), 0);
        Ok((script, format!("{digest:016x}")))
    }

    /// With every name qualified.
    async fn about_held_back(&mut self, statements: &str) -> Result<Vec<String>> {
        let query = format!(
            "SET LOCAL search_path = pg_catalog; SELECT unnest(ARRAY[{statements}]) FROM ({HELD_BACK}) own {ON_TABLES}"
        );
        texts(&mut self.source, &query).await
    }

    pub(super) async fn held_back(&mut self) -> Result<Vec<String>> {
        let mut statements = self.about_held_back("definition").await?;
        let states = "'ALTER TABLE ONLY ' || relation::regclass || CASE enabled WHEN 'D' THEN ' DISABLE ' WHEN 'A' THEN ' ENABLE ALWAYS '
                 WHEN 'R' THEN ' ENABLE REPLICA ' END || kind || ' ' || quote_ident(name),
             'COMMENT ON ' || kind || ' ' || quote_ident(name) || ' ON ' || relation::regclass || ' IS ' || quote_literal(remark)";
        statements.extend(self.about_held_back(states).await?);
        Ok(statements)
    }

    /// Each machine may have another name for its database, so each works the statement out for itself.
    async fn setting_statements(&mut self) -> Result<Vec<String>> {
        let statement = |(role, entry): (Option<String>, String)| {
            let role = role.map_or_else(|| "NULL".to_owned(), |role| quote::literal(&role));
            format!("SELECT keyway.set_default({role}, {})", quote::literal(&entry))
        };
        Ok(json::<Vec<_>>(&mut self.source, SETTINGS).await?.into_iter().map(statement).collect())
    }

    /// In the cluster's open transaction, drops what is held back and copies the settings.
    pub(super) async fn finish_schema(&mut self) -> Result<()> {
        let drop_each = "CASE WHEN kind = 'CONSTRAINT' THEN format('ALTER TABLE %s DROP CONSTRAINT %I', relation::regclass, name)
                         WHEN kind = 'FORCE' THEN format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', relation::regclass)
                         WHEN definition IS NOT NULL THEN format('DROP %s %I ON %s', kind, name, relation::regclass) END";
        let mut drops = self.about_held_back(drop_each).await?;
        drops.extend(self.setting_statements().await?);
        for sql in drops {
            self.cluster.run(&sql).await?;
        }
        Ok(())
    }

    pub(super) async fn check_schema(&mut self) -> Result<()> {
        if self.read_schema().await?.1 == self.progress.schema_digest { Ok(()) } else { Err(schema_changed()) }
    }
}

pub(super) fn schema_changed() -> Error {
    Error::new(code::WRONG_STATE, "the source's schema has changed since the import began")
        .hint("End this import with --abort, empty the cluster, and start again.")
}
