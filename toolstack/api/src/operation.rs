//! One route and its bodies, as OpenAPI describes them.

use std::marker::PhantomData;

use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::target::Shape;
use crate::{Event, Role};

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
    pub fn variants(&self) -> Vec<(String, String)> {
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

    pub fn describe(&self, id: &str) -> Value {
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
