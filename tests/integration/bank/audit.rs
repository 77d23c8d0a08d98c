//! Checking what clients were told against the machines' own rows.

use std::collections::BTreeMap;

use super::clients::History;
use super::{ACCOUNTS, OPENING_BALANCE};
use crate::support::{COUNT_PREPARED, Cluster, Told, value};

/// All that is wrong.
pub async fn audit(cluster: &Cluster, history: &History) -> Vec<String> {
    let mut faults: Vec<String> =
        history.torn.iter().map(|(read, error)| format!("a read ({read:?}) was off by {error}")).collect();
    let mut entries: BTreeMap<i64, Vec<(i64, i64)>> = BTreeMap::new();
    let mut balances: BTreeMap<i64, Vec<i64>> = BTreeMap::new();
    for index in 0..cluster.machines.count {
        let machine = cluster.machine(index).await;
        let prepared = value(&machine, COUNT_PREPARED).await;
        if prepared != "0" {
            faults.push(format!("{prepared} left prepared on machine {index}"));
        }
        for row in machine.query("SELECT transfer, account, amount FROM ledger", &[]).await.unwrap() {
            entries.entry(row.get(0)).or_default().push((row.get(1), row.get(2)));
        }
        for row in machine.query("SELECT id, balance FROM accounts", &[]).await.unwrap() {
            balances.entry(row.get(0)).or_default().push(row.get(1));
        }
    }

    let mut due: BTreeMap<i64, i64> = (1..=ACCOUNTS).map(|account| (account, OPENING_BALANCE)).collect();
    entries.values().flatten().for_each(|(account, amount)| *due.entry(*account).or_default() += amount);
    for (account, due) in due {
        let found = balances.remove(&account).unwrap_or_default();
        if found != [due] {
            faults.push(format!("account {account} holds {found:?}, and its entries make {due}"));
        }
    }

    for (transfer, told) in &history.transfers {
        let found = entries.remove(&transfer.id).unwrap_or_default();
        let is_whole = found.len() == transfer.legs.len() && transfer.legs.iter().all(|leg| found.contains(leg));
        let fault = match told {
            Told::Committed if found.is_empty() => "was acknowledged, but is lost".to_owned(),
            Told::Failed if is_whole => "failed, but is present".to_owned(),
            _ if is_whole || found.is_empty() => continue,
            _ => format!("is half done or doubled: {found:?} of {:?}", transfer.legs),
        };
        faults.push(format!("transfer {} {fault}", transfer.id));
    }
    faults.extend(entries.keys().map(|id| format!("transfer {id} was never made, but is present")));
    faults
}
