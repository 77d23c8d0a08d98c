//! Having the source follow the cluster after the cutover, as a subscriber to its change stream.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Import;
use super::cutover::{SEQUENCES, VIEWS, set_read_only};
use super::source::{ImportedTable, set_identity};
use crate::backend::Reply;
use crate::error::{Error, Result, code};
use crate::ops::queries::{text, texts};
use crate::replication::publisher::slots;
use crate::sql::quote;

/// Of the publication, the slot and the subscription.
const NAME: &str = "keyway_way_back";

const FIRING_TRIGGERS: &str =
    "SELECT format('%I on %s', tgname, tgrelid::regclass) FROM pg_trigger WHERE tgenabled IN ('A', 'R') ORDER BY 1";

impl Import<'_> {
    /// The rows that come back already have what the cluster's triggers did.
    pub(super) async fn check_way_back(&mut self) -> Result<()> {
        let triggers = texts(&mut self.source, FIRING_TRIGGERS).await?;
        if self.request.follows_back && !triggers.is_empty() {
            let message = format!(
                "the source can't follow the cluster, since these triggers would fire again: {}",
                triggers.join(", ")
            );
            return Err(Error::new(code::WRONG_STATE, message)
                .hint("Use ENABLE TRIGGER without ALWAYS or REPLICA before the import, or leave out --follow-back."));
        }
        Ok(())
    }

    /// Before the source's writes are stopped, so that missing rights or a wrong address cost no pause.
    pub(super) async fn prepare_way_back(&mut self, tables: &[ImportedTable]) -> Result<()> {
        self.remove_way_back().await?;
        if !self.request.follows_back {
            return Ok(());
        }
        // Postgres would refuse to change their rows once they are published.
        for (table, _) in &self.progress.borrowed {
            set_identity(&mut self.cluster, table, "FULL").await?;
        }
        let names: Vec<String> = tables.iter().map(|table| format!("ONLY {}", table.name)).collect();
        self.cluster.run(&format!("CREATE PUBLICATION {NAME} FOR TABLE {}", names.join(", "))).await?;
        let login = &self.request.cluster.credentials;
        let password = login.password.as_ref().map_or("", |own| own.expose());
        let [user, password] = [&login.user, password].map(|own| utf8_percent_encode(own, NON_ALPHANUMERIC));
        let url = self.request.cluster.dialer.address.to_string().replacen("://", &format!("://{user}:{password}@"), 1);
        let subscribe = format!(
            "CREATE SUBSCRIPTION {NAME} CONNECTION {} PUBLICATION {NAME} WITH (enabled = false, create_slot = false, copy_data = false)",
            quote::literal(&url)
        );
        let hint = "To follow the cluster, the source must reach it at the address in --to, and let its user create subscriptions.";
        self.source.run(&subscribe).await.map(drop).map_err(|error| error.hint(hint))
    }

    /// When the last of the source's changes has been applied, since none may go back.
    pub(super) async fn begin_way_back(&mut self) -> Result<()> {
        if self.request.follows_back {
            self.replicate(&format!("CREATE_REPLICATION_SLOT {NAME} LOGICAL pgoutput NOEXPORT_SNAPSHOT")).await?;
        }
        Ok(())
    }

    /// Starts it after a cutover, and otherwise removes it.
    pub(super) async fn settle_way_back(&mut self) -> Result<()> {
        if !self.progress.is_cut_over {
            self.remove_way_back().await?;
        } else if self.is_subscribed().await? {
            self.source.run(&format!("ALTER SUBSCRIPTION {NAME} ENABLE")).await?;
            (self.request.say)(&format!("The source follows the cluster, through its subscription {NAME}."));
        }
        Ok(())
    }

    /// Waits until the source has all of the cluster's changes, and has it take writes again.
    pub(super) async fn go_back(&mut self) -> Result<()> {
        if !self.is_subscribed().await? {
            return Err(Error::new(code::WRONG_STATE, "the source doesn't follow the cluster")
                .hint("That needs a cutover with --follow-back."));
        }
        // A new slot begins after every commit so far.
        let end = format!("{NAME}_end");
        self.drop_slot(&end).await?;
        let made = self.replicate(&format!("CREATE_REPLICATION_SLOT {end} LOGICAL pgoutput NOEXPORT_SNAPSHOT")).await?;
        self.drop_slot(&end).await?;
        (self.request.say)("Waiting for the source to apply the cluster's last changes. Its log tells if it can't.");
        let position = quote::literal(made.text(0, 1).unwrap_or_default());
        let is_level = format!(
            "SELECT confirmed_flush_lsn >= {position} FROM pg_catalog.pg_replication_slots WHERE slot_name = '{NAME}'"
        );
        while text(&mut self.cluster, &is_level).await? != "t" {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        for read in texts(&mut self.source, SEQUENCES).await? {
            self.source.run(&text(&mut self.cluster, &read).await?).await?;
        }
        for refresh in texts(&mut self.source, VIEWS).await? {
            self.source.run(&refresh).await?;
        }
        set_read_only(&mut self.source, false).await?;
        self.source.run(&format!("ALTER SUBSCRIPTION {NAME} DISABLE")).await?;
        self.remove_way_back().await?;
        (self.request.say)("The source has every write, and takes new ones. Point the application at it.");
        Ok(())
    }

    async fn is_subscribed(&mut self) -> Result<bool> {
        let count = format!(
            "SELECT count(subname) FROM pg_subscription JOIN pg_database d ON d.oid = subdbid WHERE (subname, datname) = ('{NAME}', current_database())"
        );
        Ok(text(&mut self.source, &count).await? != "0")
    }

    async fn remove_way_back(&mut self) -> Result<()> {
        if self.is_subscribed().await? {
            self.source
                .run(&format!("ALTER SUBSCRIPTION {NAME} SET (slot_name = NONE); DROP SUBSCRIPTION {NAME}"))
                .await?;
        }
        if text(&mut self.cluster, &format!("SELECT count(*) FROM pg_catalog.pg_publication WHERE pubname = '{NAME}'"))
            .await?
            != "0"
        {
            self.drop_slot(NAME).await?;
            self.cluster.run(&format!("DROP PUBLICATION {NAME}")).await?;
        }
        Ok(())
    }

    async fn drop_slot(&self, name: &str) -> Result<()> {
        match self.replicate(&format!("DROP_REPLICATION_SLOT {name} WAIT")).await {
            Err(error) if error.code() == slots::UNDEFINED => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn replicate(&self, command: &str) -> Result<Reply> {
        self.request.cluster.open(&[("replication", "database")]).await?.run(command).await
    }
}
