//! Keeps the published JSON Schemas current. The end-to-end tests hold each output to them.

use expect_test::expect_file;
use schemars::{JsonSchema, generate::SchemaSettings};
use systrace_analysis::{compare::Comparison, memory::MemoryReport, report::Report};

fn schema<T: JsonSchema>() -> String {
    let generator = SchemaSettings::draft2020_12().for_serialize().into_generator();
    format!("{:#}\n", generator.into_root_schema_for::<T>().to_value())
}

#[test]
fn the_schemas_are_current() {
    expect_file!["../../docs/reference/report.schema.json"].assert_eq(&schema::<Report>());
    expect_file!["../../docs/reference/compare.schema.json"].assert_eq(&schema::<Comparison>());
    expect_file!["../../docs/reference/memory.schema.json"].assert_eq(&schema::<MemoryReport>());
}
