//! The cluster's sessions and locks. A client has one row and one pid, whichever backends it holds.
//!
//! The machines are asked as the control role, since an operator looks when the pools are stuck. So what the asking role may
//! not see is taken out here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use futures::future::join_all;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tokio_postgres::types::Type;

use super::totals::Row;
use crate::error::{Error, Result};
use crate::exec::clients::{PIDS_OF_A_MACHINE, Question};
use crate::exec::{Context, StatementRun};
use crate::placement::MachineId;
use crate::sql::command::is_query;
use crate::sql::redact::redact;
use crate::wire::response::Severity;

/// An operator needs the other machines' part most when one doesn't answer.
const MACHINE_LIMIT: Duration = Duration::from_secs(2);
/// What any role sees of another's session.
const PUBLIC_COLUMNS: &[&str] =
    &["datid", "datname", "pid", "usesysid", "usename", "application_name", "backend_xid", "backend_xmin"];
/// What a client's row takes from one of its backends.
const FROM_BACKEND: &[&str] = &["wait_event_type", "wait_event", "backend_xid", "backend_xmin", "query_id"];

/// As `keyway.backends` gives it.
#[derive(Deserialize)]
struct Report {
    backends: Vec<Backend>,
    locks: Vec<Row>,
}

#[derive(Deserialize)]
struct Backend {
    pid: i32,
    started: i64,
    /// It is an idle connection of a pool, or one of the control role's.
    is_spare: bool,
    is_in_database: bool,
    blockers: Vec<i32>,
    row: Row,
}

/// What the asking role may do to another's sessions.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Rights {
    /// That role's.
    oid: u32,
    may_see: bool,
    pub may_cancel: bool,
    pub may_terminate: bool,
}

#[derive(Clone, Copy)]
pub enum Owner {
    Proxy,
    /// With its pid there, and its start.
    Machine(MachineId, i32, i64),
}

pub struct Session {
    pub owner: Owner,
    pub rights: Rights,
    row: Row,
    blockers: BTreeSet<i32>,
}

pub struct Activity {
    /// By the pids that are shown.
    pub sessions: BTreeMap<i32, Session>,
    locks: Vec<Row>,
}

impl Activity {
    pub async fn gather(run: &mut StatementRun<'_>, wants_locks: bool, context: &Context) -> Result<Self> {
        let (snapshot, home) = (&context.snapshot, run.join_one(run.home(), context).await?);
        let reply = run.ask(home, "SELECT keyway.rights_over_roles()", &[]).await?;
        let rights: HashMap<String, Rights> = serde_json::from_str(reply.text(0, 0).unwrap_or("{}"))?;
        let over_unknown = rights.get("").copied().unwrap_or_default();
        let rights_over =
            |row: &Row| rights.get(row["usename"].as_str().unwrap_or_default()).map_or(over_unknown, |own| *own);
        let ask = async |at: MachineId| {
            let client = snapshot.machines[at].control(MACHINE_LIMIT).await.ok()?;
            let row = client.query_typed_one("SELECT keyway.backends($1)", &[(&wants_locks, Type::BOOL)]).await.ok()?;
            Some((at, serde_json::from_str::<Report>(row.try_get(0).ok()?).ok()?))
        };
        let machines = snapshot
            .map
            .machines()
            .iter()
            .filter(|&at| !snapshot.machines[at].dialer.is_down())
            .sorted_by_key(|&at| at != home);
        let both =
            async { Ok(tokio::join!(run.worker.database.clients.ask(Question::List), join_all(machines.map(ask)))) };
        let (clients, reports) = run.client.wait(both).await?;

        let silent = snapshot.map.machines().iter().filter(|&at| reports.iter().flatten().all(|(own, _)| *own != at));
        for machine in silent {
            let message = format!(
                "machine \"{}\" does not answer, so its processes and locks are left out",
                snapshot.machines[machine].dialer.name
            );
            run.client.report(Severity::Warning, &Error::new("01000", message));
        }

        let (mut own, mut holders) = (Self { sessions: BTreeMap::new(), locks: Vec::new() }, HashMap::new());
        for client in clients? {
            holders.extend(client.backends.iter().map(|&backend| (backend, client.pid)));
            let Json::Object(mut row) = serde_json::to_value(&client)? else { continue };
            row.extend([("backend_type".to_owned(), json!("client backend")), ("backends".to_owned(), Json::Null)]);
            if client.state != "active" {
                row.extend([
                    ("wait_event_type".to_owned(), json!("Client")),
                    ("wait_event".to_owned(), json!("ClientRead")),
                ]);
            }
            // The role may have been renamed or dropped since the login, and its name given to another.
            if let Some(oid) = client.role_oid {
                row["usename"] = rights.iter().find(|(_, own)| own.oid == oid).map(|(name, _)| name.as_str()).into();
            }
            own.sessions.insert(
                client.pid,
                Session { owner: Owner::Proxy, rights: rights_over(&row), row, blockers: BTreeSet::new() },
            );
        }
        for (machine, Report { backends, locks }) in reports.into_iter().flatten() {
            let offset =
                if machine == home { 0 } else { (machine + usize::from(machine < home)) as i32 * PIDS_OF_A_MACHINE };
            let backends: Vec<Backend> = backends
                .into_iter()
                .filter(|own| machine == home || own.is_in_database || holders.contains_key(&(own.pid, own.started)))
                .collect();
            // Several machines may be on one server, and list the same backend.
            let mut shown =
                |own: &Backend| *holders.entry((own.pid, own.started)).or_insert(own.pid % PIDS_OF_A_MACHINE + offset);
            let pids: HashMap<i32, i32> = backends.iter().map(|own| (own.pid, shown(own))).collect();
            for backend in backends.into_iter() {
                let (pid, rights) = (pids[&backend.pid], rights_over(&backend.row));
                own.add_backend(pid, Owner::Machine(machine, backend.pid, backend.started), rights, backend, &pids);
            }
            own.add_locks(locks, &pids, machine == home);
        }
        Ok(own)
    }

    fn add_backend(&mut self, pid: i32, owner: Owner, rights: Rights, mut backend: Backend, pids: &HashMap<i32, i32>) {
        let shown = |own: i32| pids.get(&own).copied().unwrap_or_default();
        let blockers = backend.blockers.iter().map(|&own| shown(own));
        match self.sessions.get_mut(&pid) {
            Some(Session { owner: Owner::Proxy, row, blockers: known, .. }) => {
                known.extend(blockers);
                let tells_more = |key: &str| match key.starts_with("wait_") {
                    true => backend.row["state"] == "active" && (!backend.blockers.is_empty() || known.is_empty()),
                    false => row.get(key).is_none_or(Json::is_null),
                };
                let taken = FROM_BACKEND.iter().filter(|key| tells_more(key)).collect_vec();
                row.extend(taken.into_iter().filter_map(|&key| Some((key.to_owned(), backend.row.remove(key)?))));
            }
            Some(_) => {}
            None if backend.is_spare => {}
            None => {
                let leader = backend.row.get("leader_pid").and_then(Json::as_i64).map(|own| shown(own as i32));
                backend.row.extend([("pid".to_owned(), pid.into()), ("leader_pid".to_owned(), leader.into())]);
                self.sessions.insert(pid, Session { owner, rights, blockers: blockers.collect(), row: backend.row });
            }
        }
    }

    /// A prepared transaction's have no pid.
    fn add_locks(&mut self, locks: Vec<Row>, pids: &HashMap<i32, i32>, is_home: bool) {
        for mut lock in locks {
            let pid = lock["pid"]
                .as_i64()
                .map(|own| pids.get(&(own as i32)).copied().filter(|own| self.sessions.contains_key(own)));
            if pid != Some(None) && (is_home || lock["database"].is_null() || !lock["datname"].is_null()) {
                lock.insert("pid".to_owned(), pid.flatten().into());
                self.locks.push(lock);
            }
        }
    }

    pub fn rows(&self) -> Json {
        let visible = |Session { row, rights, .. }: &Session| {
            let columns = row.iter().filter(|(key, _)| rights.may_see || PUBLIC_COLUMNS.contains(&key.as_str()));
            let mut row: Row = columns.map(|(key, value)| (key.clone(), value.clone())).collect();
            let query = row.entry("query").or_insert(json!("<insufficient privilege>"));
            // These rows become a part of a statement, which home may log.
            let has_secret = |sql: &&str| !is_query(sql.as_bytes()) && sql.to_ascii_lowercase().contains("password");
            if let Some(sql) = query.as_str().filter(has_secret) {
                *query = redact(sql.as_bytes(), true).into();
            }
            Json::Object(row)
        };
        self.sessions.values().map(visible).collect()
    }

    /// A client that has locked a table on several machines has that lock once.
    pub fn locks(&self) -> Json {
        let identity = |lock: &&Row| {
            let is_shared = lock["locktype"] == "relation" && !lock["relation_name"].is_null();
            if is_shared {
                json!([lock["pid"], lock["relation_name"], lock["mode"], lock["granted"]])
            } else {
                Json::Object((*lock).clone())
            }
        };
        self.locks.iter().unique_by(identity).cloned().map(Json::Object).collect()
    }

    pub fn blockers(&self) -> Json {
        let blocked = self.sessions.iter().filter(|(_, own)| !own.blockers.is_empty());
        Json::Object(blocked.map(|(pid, own)| (pid.to_string(), json!(own.blockers))).collect())
    }
}
