//! The OpenAPI document. utoipa derives it from the table of routes, and this file adds what is
//! particular to Xoar: the client certificates, their roles, and a path for each action.

use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa::PartialSchema;
use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{SecurityRequirement, SecurityScheme};
use utoipa::openapi::{HttpMethod, Info, Required, Server, extensions::ExtensionsBuilder};

use crate::access::SERVER_NAME;
use crate::route::{Description, Row, rows};

/// Describes the API in OpenAPI 3.1. An operation's `x-role` is the least that its certificate
/// must be.
pub fn openapi() -> Value {
    let (mut document, rows) = (Description::openapi(), rows());
    document.info = Info::new("Xoar Toolstack", env!("CARGO_PKG_VERSION"));
    document.servers = Some(vec![Server::new(format!("https://{SERVER_NAME}"))]);
    document.security = Some(vec![SecurityRequirement::new("certificate", [""; 0])]);
    let scheme =
        SecurityScheme::MutualTls { description: None, deprecated: None, extensions: None };
    document.components.get_or_insert_default().add_security_scheme("certificate", scheme);

    for (path, item) in std::mem::take(&mut document.paths.paths) {
        use HttpMethod::{Delete, Get, Post, Put};
        for (method, operation) in
            [(Get, item.get), (Post, item.post), (Put, item.put), (Delete, item.delete)]
        {
            let Some(operation) = operation else { continue };
            let row = rows.iter().filter(|row| operation.operation_id.as_deref() == Some(row.name));
            for (path, operation) in row.flat_map(|row| complete(&path, operation.clone(), row)) {
                document.paths.add_path_operation(path, vec![method.clone()], operation);
            }
        }
    }
    json!(document)
}

/// Returns an operation with its path, once for each word that a choice in that path can be.
fn complete(path: &str, mut operation: Operation, row: &Row) -> Vec<(String, Operation)> {
    operation.tags = None;
    operation.extensions = Some(ExtensionsBuilder::new().add("x-role", json!(row.role)).build());
    let names = row.segments.iter().filter(|(_, words)| words.is_empty()).map(|(name, _)| {
        let parameter = ParameterBuilder::new().name(*name).parameter_in(ParameterIn::Path);
        parameter.required(Required::True).schema(Some(String::schema())).build().into()
    });
    operation.parameters = Some(names.chain(operation.parameters.unwrap_or_default()).collect());

    let Some((name, words)) = row.segments.iter().find(|(_, words)| !words.is_empty()) else {
        return vec![(path.into(), operation)];
    };
    let variant = |word: &&str| {
        let mut operation = operation.clone();
        operation.operation_id = Some(format!("{}_{word}", row.name));
        (path.replace(&format!("{{{name}}}"), word), operation)
    };
    words.iter().map(variant).collect()
}
