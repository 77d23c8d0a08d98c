//! Asking the other proxies something, by way of home.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_postgres::types::Type;
use tracing::debug;

use super::Catalog;
use crate::error::Result;

/// For a proxy that has died, and whose report has yet to expire.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(3);

impl Catalog {
    /// Gives the answers that come in time.
    pub async fn ask_proxies(&self, question: &str) -> Result<Vec<String>> {
        let (id, began) = (rand::random::<i64>(), Instant::now());
        let values = [(&id as _, Type::INT8), (&self.proxy as _, Type::TEXT), (&question as _, Type::TEXT)];
        let asked = self.home().await?.query_typed_one("SELECT keyway.ask_proxies($1, $2, $3)", &values).await?;
        let mut answers = Vec::new();
        while answers.len() < asked.try_get::<_, i64>(0)? as usize && began.elapsed() < ANSWER_LIMIT {
            sleep(POLL.max(began.elapsed() / 4)).await;
            let take = "DELETE FROM keyway.question WHERE id = $1 AND answer IS NOT NULL RETURNING answer";
            for row in self.home().await?.query_typed(take, &values[..1]).await? {
                answers.push(row.try_get(0)?);
            }
        }
        Ok(answers)
    }

    /// Never returns.
    pub async fn answer_proxies<F: Future<Output = String>>(&self, answer: impl Fn(String) -> F) {
        let mut news = self.notifications();
        while news.changed().await.is_ok() {
            if let Err(error) = self.answer_pending(&answer).await {
                debug!("cannot answer another proxy: {}", error.message());
            }
        }
    }

    async fn answer_pending<F: Future<Output = String>>(&self, answer: &impl Fn(String) -> F) -> Result<()> {
        let pending = "SELECT id, question FROM keyway.question WHERE proxy = $1 AND answer IS NULL";
        let rows = self.home().await?.query_typed(pending, &[(&self.proxy, Type::TEXT)]).await?;
        for row in rows {
            let (id, own): (i64, _) = (row.try_get(0)?, answer(row.try_get(1)?).await);
            let values = [(&id as _, Type::INT8), (&self.proxy as _, Type::TEXT), (&own as _, Type::TEXT)];
            self.home()
                .await?
                .query_typed("UPDATE keyway.question SET answer = $3 WHERE (id, proxy) = ($1, $2)", &values)
                .await?;
        }
        Ok(())
    }
}
