//! Having the source follow the cluster after the cutover, as a subscriber to its change stream.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Import;
use super::source::{ImportedTable, set_identity};
use crate::error::Result;
use crate::ops::queries::text;
use crate::sql::quote;

/// Of the publication, the slot and the subscription.
const NAME: &str = "keyway_way_back";

impl Import<'_> {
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
            if text(
                &mut self.cluster,
                &format!("SELECT count(*) FROM pg_catalog.pg_replication_slots WHERE slot_name = '{NAME}'"),
            )
            .await?
                != "0"
            {
                self.replicate(&format!("DROP_REPLICATION_SLOT {NAME}")).await?;
            }
            self.cluster.run(&format!("DROP PUBLICATION {NAME}")).await?;
        }
        Ok(())
    }

    async fn replicate(&self, command: &str) -> Result<()> {
        self.request.cluster.open(&[("replication", "database")]).await?.run(command).await.map(drop)
    }
}
