//! A cache that is bounded in bytes. Whoever inserts says what the entry weighs.

use std::cell::RefCell;
use std::hash::Hash;
use std::rc::Rc;

use quick_cache::{Equivalent, Weighter, unsync};

pub struct Cache<K, V>(RefCell<unsync::Cache<K, Weighed<V>, ByWeight>>);

type Weighed<V> = (Rc<V>, u64);

struct ByWeight;

impl<K, V> Weighter<K, Weighed<V>> for ByWeight {
    fn weight(&self, _: &K, (_, weight): &Weighed<V>) -> u64 {
        *weight
    }
}

impl<K: Eq + Hash, V> Cache<K, V> {
    const OVERHEAD: usize = 512;

    pub fn new(bytes: usize) -> Self {
        Self(RefCell::new(unsync::Cache::with_weighter(bytes as u64, ByWeight)))
    }

    pub fn get(&self, key: &(impl Hash + Equivalent<K> + ?Sized)) -> Option<Rc<V>> {
        self.0.borrow().get(key).map(|(value, _)| Rc::clone(value))
    }

    pub fn insert(&self, key: K, value: V, bytes: usize) -> Rc<V> {
        let value = Rc::new(value);
        self.0.borrow_mut().insert(key, (Rc::clone(&value), (bytes + Self::OVERHEAD) as u64));
        value
    }

    pub fn bytes(&self) -> u64 {
        self.0.borrow().weight()
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}
