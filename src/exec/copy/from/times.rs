//! The defaults of a COPY that read the clock. Each is worked out once, and goes with every row.

use crate::error::Result;
use crate::exec::query::stand_ins::{share_time, spans_clocks};
use crate::exec::{Context, StatementRun};
use crate::placement::MachineSet;
use crate::placement::schema::Relation;
use crate::sql::copy::Copy;
use crate::sql::text::Text;
use crate::sql::{clocks, quote, session};
use crate::wire::copy::Format;
use crate::wire::row;

/// A column that the client's rows lack, and its value in their format.
pub type AddedColumn = (String, Vec<u8>);

/// The client's statement, with more columns.
pub fn widened<'a>(copy: &'a Copy, table: &Relation, added: impl Iterator<Item = &'a String>) -> String {
    let columns: Vec<String> = copy.columns.iter().chain(added).map(|name| quote::name(name)).collect();
    format!("COPY {} ({}) {}", quote::qualified(&[&table.schema, &table.name]), columns.join(", "), copy.tail)
}

/// For a COPY on these machines, which have joined. A default of the key is left to `Segment`.
pub async fn clock_columns(
    run: &mut StatementRun<'_>,
    copy: &Copy,
    table: &Relation,
    machines: MachineSet,
    context: &Context,
) -> Result<Vec<AddedColumn>> {
    let (names, key, mut added) = (context.names(), table.key().map_or(&[][..], |(key, _)| key), Vec::new());
    for (at, column) in table.columns.iter().enumerate() {
        let is_left =
            !copy.columns.is_empty() && !copy.columns.contains(&column.name) && spans_clocks(run.txn, machines);
        let Some(default) = clocks::clock_default(column, names).filter(|_| is_left) else { continue };
        share_time(run, machines, default.as_bytes(), context).await?;
        run.note_enlisted(machines, crate::plan::Access::MayWrite);
        let Some(own_type) = context.snapshot.schema.type_of(column.type_oid).filter(|_| !key.contains(&at)) else {
            continue;
        };
        let (is_binary, value) = (copy.dialect()?.format == Format::Binary, with_one_time(default, context));
        let value = format!("CAST({value} AS {})", own_type.name);
        let (name, own) =
            (quote::literal(&quote::qualified(&[&table.schema, &table.name])), quote::literal(&column.name));
        let sql = format!(
            "SELECT {}, pg_catalog.has_any_column_privilege({name}, 'INSERT') \
             AND NOT pg_catalog.has_column_privilege({name}, {own}, 'INSERT')",
            if is_binary { value } else { format!("keyway.exact_text({value})") }
        );
        run.txn.conn(run.home())?.call(&sql, &[], is_binary);
        let body = run.replies(run.only_home()).await?.pop().unwrap_or_default().rows.pop().unwrap_or_default();
        let mut fields = row::fields(&body);
        added.extend(fields.next().flatten().map(|value| (column.name.clone(), value.to_vec())));
        if matches!(fields.next().flatten(), Some(b"t" | [1])) {
            let what = format!("the default of \"{}\"", column.name);
            return Err(clocks::own_time(&what, "Grant INSERT on that column."));
        }
    }
    Ok(added)
}

/// Stored SQL, with the stand-ins for its calls of the clock.
pub fn with_one_time(sql: &str, context: &Context) -> String {
    let text = Text::new(sql, true);
    session::replace(&text, session::clock_calls(&text, context.names()))
}
