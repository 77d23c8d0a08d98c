//! The read batches of one statement that are open on one thread. See `query::read_batch`.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use bytes::Bytes;
use futures::channel::oneshot;

use super::eligibility::Eligibility;
use super::{Call, Fetch, Statement};
use crate::backend::{Pools, Settings};
use crate::exec::context::Context;
use crate::placement::schema::Schema;
use crate::placement::{MachineId, MachineSet};
use crate::plan::{Access, Route};
use crate::sql::names::Effect;
use crate::txn::Transaction;
use crate::wire::request::{Arguments, Object};

const MAX_FOLLOWERS: usize = 63;

/// Of one statement. Each newcomer looks through them all.
const MAX_OPEN: usize = 128;

#[derive(Default)]
pub struct ReadBatches {
    /// A batch is its leader's, and goes from here by being dropped.
    open: RefCell<Vec<Weak<ReadBatch>>>,
    pub looks_left: Cell<u8>,
    pub eligibility: Eligibility,
}

pub struct ReadBatch {
    machine: MachineId,
    /// The id of its context, and the version of that one's snapshot.
    context: (u64, u64),
    pools: Rc<Pools>,
    settings: Arc<Settings>,
    pub followers: RefCell<Vec<Follower>>,
}

/// Dropping it has its session run the query alone.
pub struct Follower {
    pub statement: Statement,
    pub arguments: Option<Arguments>,
    pub describe: Option<Object>,
    /// The machines whose commits it must wait for.
    pub ahead: MachineSet,
    pub result: oneshot::Sender<Bytes>,
}

impl Follower {
    pub fn call(&self) -> Call<'_> {
        let (statement, arguments) = (&self.statement, self.arguments.as_ref());
        Call { statement, arguments, describe: self.describe, fetch: Fetch::All, last: true }
    }
}

impl ReadBatches {
    /// For a route whose statements may be run twice with nobody the wiser.
    pub fn of(route: &Route, schema: &Schema) -> Option<Self> {
        let may_act = route.effects.has(Effect::MayAct) || !schema.acts_only_by_name;
        (route.access == Access::Reads && !route.needs_home && !may_act).then(Self::default)
    }

    /// A batch with room that goes the same way.
    pub fn find(&self, machine: MachineId, context: &Context, txn: &Transaction) -> Option<Rc<ReadBatch>> {
        let mut open = self.open.borrow_mut();
        open.retain(|own| own.upgrade().is_some_and(|own| own.followers.borrow().len() < MAX_FOLLOWERS));
        open.iter().filter_map(Weak::upgrade).find(|own| {
            own.machine == machine
                && own.context == (context.id, context.version)
                && Rc::ptr_eq(&own.pools, &txn.pools)
                && own.settings == txn.settings
        })
    }

    pub fn open(&self, machine: MachineId, context: &Context, txn: &Transaction) -> Rc<ReadBatch> {
        let (context, pools, settings) =
            ((context.id, context.version), Rc::clone(&txn.pools), Arc::clone(&txn.settings));
        let batch = Rc::new(ReadBatch { machine, context, pools, settings, followers: RefCell::default() });
        let mut open = self.open.borrow_mut();
        if open.len() < MAX_OPEN {
            open.push(Rc::downgrade(&batch));
        }
        batch
    }
}
