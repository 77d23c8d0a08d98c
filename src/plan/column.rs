//! A column that moves between a plan's steps, as Postgres has described it.

use crate::placement::KeyKind;
use crate::placement::schema::{Schema, TypeForm};
use crate::wire::oid;

#[derive(Clone, Debug)]
pub struct Column {
    pub type_oid: u32,
    pub type_name: String,
    /// As SQL, if it has one.
    pub collation: Option<String>,
    /// As SQL, if it is of a domain and the statement could tell that from its base type.
    pub domain: Option<String>,
    /// The array type that it travels in, if it travels in binary. Other types go as text.
    pub binary_array: Option<u32>,
}

impl Column {
    /// Gives `None` for a type that no parameter can have.
    pub fn new(type_oid: u32, schema: &Schema) -> Option<Self> {
        let known = schema.type_of(type_oid).filter(|known| known.form != TypeForm::Pseudo || type_oid == oid::VOID)?;
        let is_portable = known.form == TypeForm::Scalar && type_oid < oid::FIRST_USER && known.array != 0;
        Some(Self {
            type_oid,
            type_name: known.name.clone(),
            collation: None,
            domain: None,
            binary_array: is_portable.then_some(known.array),
        })
    }

    pub fn is_binary(&self) -> bool {
        self.binary_array.is_some()
    }

    pub fn key_kind(&self) -> Option<KeyKind> {
        KeyKind::of_type(self.type_oid)
    }
}
