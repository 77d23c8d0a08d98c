//! The rules that are proposed, and what trying them on a scratch copy of the schema shows.

use anyhow::Result;
use itertools::Itertools;

use super::demand::Use;
use super::design::colocation;
use super::source::Database;
use crate::backend::Target;
use crate::ops::import::{Findings, Original, Rules};
use crate::sql::quote;
use crate::tools::dev::{find_pg_dump, with_scratch};

/// Takes out each `colocate_references` that the rows contradict.
pub async fn try_out(target: &Target, database: &Database, uses: &[Use], rules: &mut Vec<String>) -> Result<Findings> {
    let mut original = Original::read(target, find_pg_dump).await?;
    let workload: Vec<String> = uses.iter().map(|own| own.examples[0].clone()).collect();
    let path = database.path.iter().map(|schema| quote::name(schema)).join(", ");
    with_scratch(original.major, &original.setup(), async |scratch| {
        loop {
            let findings = original.try_on(scratch, &Rules::parse(&rules.join("\n"))?, &workload, &path).await?;
            let count = rules.len();
            for table in &findings.straying {
                rules.retain(|rule| *rule != colocation(table.strip_prefix("public.").unwrap_or(table)));
            }
            if rules.len() == count {
                return Ok(findings);
            }
        }
    })
    .await
}

/// The file that `import` and `reshard` take.
pub fn file(heading: &str, rules: &[String], findings: &str) -> String {
    let comment =
        |text: &str| text.split(['\n', '\r']).map(|line| format!("-- {line}").trim_end().to_owned()).join("\n");
    format!("{}\n\n{}\n\n{}\n", comment(heading), rules.join("\n"), comment(findings))
}
