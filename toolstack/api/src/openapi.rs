//! The OpenAPI document, from the table of routes and the types that they carry.

use std::marker::PhantomData;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::target::{PREFIX, Shape};
use crate::{Error, Event, Role, SERVER_NAME};

/// A kind of body.
pub(crate) trait Content {
    /// OpenAPI's map from media type to schema.
    fn media(generator: &mut SchemaGenerator) -> Option<Value>;
}

pub(crate) struct Nothing;
pub(crate) struct Bytes;
pub(crate) struct Json<T>(PhantomData<T>);
pub(crate) struct Metrics;
pub(crate) struct EventStream;

impl Content for Nothing {
    fn media(_: &mut SchemaGenerator) -> Option<Value> {
        None
    }
}

impl Content for Bytes {
    fn media(_: &mut SchemaGenerator) -> Option<Value> {
        Some(json!({ "application/octet-stream": {} }))
    }
}

impl<T: JsonSchema> Content for Json<T> {
    fn media(generator: &mut SchemaGenerator) -> Option<Value> {
        Some(json!({ "application/json": { "schema": generator.subschema_for::<T>() } }))
    }
}

impl Content for Metrics {
    fn media(_: &mut SchemaGenerator) -> Option<Value> {
        Some(json!({ "text/plain": { "schema": { "type": "string" } } }))
    }
}

impl Content for EventStream {
    fn media(generator: &mut SchemaGenerator) -> Option<Value> {
        let event = generator.subschema_for::<Event>();
        Some(json!({ "text/event-stream": { "schema": { "type": "string" }, "x-data": event } }))
    }
}

/// A row of the table of routes.
pub(crate) struct Operation {
    pub name: &'static str,
    pub summary: &'static str,
    pub method: &'static str,
    pub path: &'static str,
    pub role: Role,
    pub fields: Vec<Shape>,
    pub request: Option<Value>,
    pub response: Option<Value>,
}

impl Operation {
    /// Its path and id, once for each word that its `{action}` can be.
    fn variants(&self) -> Vec<(String, String)> {
        let words = self.fields.iter().find_map(|field| match field {
            Shape::OneOf(words) => Some(words),
            _ => None,
        });
        let Some(words) = words else { return vec![(self.path.into(), self.name.into())] };
        let variant = |word| (self.path.replace("{action}", word), format!("{}_{word}", self.name));
        words.iter().copied().map(variant).collect()
    }

    fn parameters(&self) -> Vec<Value> {
        let mut blanks = self.path.split(['{', '}']).skip(1).step_by(2);
        let mut parameters = Vec::new();
        for field in &self.fields {
            match (field, blanks.next()) {
                (Shape::Name, Some(name)) => parameters.push(
                    json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }),
                ),
                (Shape::Query(query), _) => {
                    let query = query.as_value();
                    let needed = query["required"].as_array().cloned().unwrap_or_default();
                    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
                        let required = needed.contains(&json!(name));
                        parameters.push(
                            json!({ "name": name, "in": "query", "required": required, "schema": schema }),
                        );
                    }
                }
                _ => {}
            }
        }
        parameters
    }

    fn describe(&self, id: &str) -> Value {
        let mut operation = json!({
            "operationId": id,
            "summary": self.summary.trim(),
            "x-role": self.role,
            "parameters": self.parameters(),
            "responses": {
                "200": { "description": "Done", "content": self.response },
                "default": { "$ref": "#/components/responses/Refused" },
            },
        });
        if let Some(content) = &self.request {
            operation["requestBody"] = json!({ "required": true, "content": content });
        }
        operation
    }
}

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
