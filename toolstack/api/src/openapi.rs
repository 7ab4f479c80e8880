//! The OpenAPI document, from the table of routes and the types that they carry.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::operation::{Content, Json};
use crate::target::PREFIX;
use crate::{Error, SERVER_NAME};

/// The API in OpenAPI 3.1. An operation's `x-role` is the least that its certificate must be.
pub fn openapi() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut generator = settings.into_generator();
    let mut paths = json!({});
    for operation in crate::route::operations(&mut generator) {
        for (path, id) in operation.variants() {
            let method = operation.method.to_lowercase();
            paths[format!("{PREFIX}{path}")][method] = operation.describe(&id);
        }
    }
    let refused =
        json!({ "description": "Refused", "content": Json::<Error>::media(&mut generator) });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Xoar Toolstack", "version": env!("CARGO_PKG_VERSION") },
        "servers": [{ "url": format!("https://{SERVER_NAME}") }],
        "security": [{ "certificate": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "certificate": { "type": "mutualTLS" } },
            "responses": { "Refused": refused },
            "schemas": generator.take_definitions(true),
        },
    })
}
